"""Intercepts the calls of modules, without storing anything in them.

Note [Module hooks]
Torch's forward hooks do not serve. One would be pickled with its module, refused by
`make_graphed_callables`, and traced into compiled graphs, where a scan changes what is fused and so
the job's bits. But `Module.__call__` first reads `self._compiled_call_impl`, and calls that if it
is set. While a watcher is open, that class attribute is a descriptor. For a watched module it
returns a *hook*: a function of the module and its arguments, which makes the call itself.

Everyone else who reads the attribute gets the module's own value: Dynamo, so that it builds the
graphs of an unwatched job, and libraries that ask whether a module is compiled, as DeepSpeed does.
A descriptor is not told who reads it, so it checks that the reading frame is `Module.__call__`.

The extension (`module_hooks.hpp`) answers for the descriptor whenever the answer is known, so the
Python `__get__` runs only for a module that is new.
"""

import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _C
from .dynamo import dynamo_skip_frame, dynamo_skip_recursive
from .patching import Patch

if TYPE_CHECKING:
    from .._capture.capturer import Capturer

Hook = Callable[..., Any]

_ATTRIBUTE = "_compiled_call_impl"
_UNSEEN = "models are found only through their optimizers, and activations are not recorded"
# `_wrapped_call_impl` is the function behind `Module.__call__`.
_CALL = Patch("torch.nn", "Module._wrapped_call_impl", None, _UNSEEN, needs=("Module._call_impl",))
PATCHES = (_CALL,)
_CALL_CODE: Any = None if _CALL.missing() else nn.Module._wrapped_call_impl.__code__


class _Descriptor:
    def __init__(self) -> None:
        # By the module's id. None is for a module that is known, and needs no hook.
        self.hooks: dict[int, Hook | None] = {}
        self.references: dict[int, weakref.ref[nn.Module]] = {}  # They remove dead modules' hooks.
        self.on_first_call: Callable[[nn.Module], None] = lambda module: None
        self.on_recompute: Callable[[nn.Module], None] | None = None

    @dynamo_skip_recursive
    def __get__(self, module: Any, cls: type | None = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling():
            hook = self.hooks.get(id(module), self)  # `self` stands for a new module.
            if hook is None and self.on_recompute and _C.in_unseen_second_forward():
                self.on_recompute(module)
                hook = self.hooks.get(id(module))
            if hook is not None and sys._getframe(1).f_code is _CALL_CODE:
                if hook is self and _C.in_training_forward():
                    self.on_first_call(module)
                    hook = self.hooks.get(id(module))
                if hook is not None and hook is not self:
                    return MethodType(hook, module)  # type: ignore[arg-type]
        return module.__dict__.get(_ATTRIBUTE)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[_ATTRIBUTE] = value

    def __delete__(self, module: Any) -> None:
        module.__dict__.pop(_ATTRIBUTE, None)


_descriptor = _Descriptor()
_C.install_module_hooks(_Descriptor, _descriptor.hooks, _CALL_CODE)


def install(on_first_call: Callable[[nn.Module], None], note_gap: Callable[[str], None]) -> None:
    """`on_first_call(module)` is called for each module that runs in training and is not known."""
    _descriptor.on_first_call = on_first_call
    if _ATTRIBUTE in vars(nn.Module):
        setattr(nn.Module, _ATTRIBUTE, _descriptor)
    else:
        note_gap(f"torch.nn.Module.{_ATTRIBUTE} is missing, so {_UNSEEN}")


def on_recompute(callback: Callable[[nn.Module], None] | None) -> None:
    """Sets what to call for a module that activation checkpointing reruns outside any hook."""
    _descriptor.on_recompute = callback
    _C.expect_recompute(callback is not None)


def uninstall() -> None:
    on_recompute(None)
    if vars(nn.Module).get(_ATTRIBUTE) is _descriptor:
        setattr(nn.Module, _ATTRIBUTE, None)
    _descriptor.on_first_call = lambda module: None
    _descriptor.hooks.clear()
    _descriptor.references.clear()


def assign(module: nn.Module, hook: Hook | None) -> None:
    """Makes the module known, with a hook or without one, for as long as it lives."""
    key, hooks, references = id(module), _descriptor.hooks, _descriptor.references

    @dynamo_skip_recursive
    def remove(_dead: object) -> None:
        hooks.pop(key, None)
        references.pop(key, None)

    hooks[key] = hook
    references[key] = weakref.ref(module, remove)


def is_known(module: nn.Module) -> bool:
    return id(module) in _descriptor.hooks


def is_compiled_in_place(module: nn.Module) -> bool:
    """Whether the job has called `module.compile()`."""
    return vars(module).get(_ATTRIBUTE) is not None


def ignore(module: nn.Module) -> None:
    """Makes a module and its parts known. Those that have hooks keep them."""
    for part in module.modules():
        if not is_known(part):
            assign(part, None)


def stop_ignoring(module: nn.Module) -> None:
    """Undoes `ignore` for the module itself, so that its next call counts as a first one."""
    if _descriptor.hooks.get(id(module)) is None:
        _descriptor.hooks.pop(id(module), None)


@dynamo_skip_frame
def mode_hook(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Tells a model's layers whether the model is being trained or evaluated.

    They cannot tell by themselves, since reentrant checkpointing turns gradients off around them.
    """
    was_evaluating = _C.set_evaluating(not _C.in_training_forward())
    try:
        return (module.__dict__.get(_ATTRIBUTE) or module._call_impl)(*args, **kwargs)
    finally:
        _C.set_evaluating(was_evaluating)


def context_hook(capturer: "Capturer", model: int) -> Hook:
    """A `mode_hook` that also keeps each call in the capturer's rolling context."""
    enter, leave = capturer.enter, capturer.leave

    @dynamo_skip_frame
    def hook(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = enter(model, module, args, kwargs)
        output = mode_hook(module, *args, **kwargs)
        if call is not None:
            leave(call, output)
        return output

    return hook


def model_hook(
    monitor: _C.TorchMonitor,
    output_site: _C.ActivationSite,
    gradients: _C.Gradients,
    records_output: bool,
    inner: Hook,
    before_forward: Callable[[], None],
) -> Hook:
    """The hook of a model's outermost wrapper, which makes the call through `inner`.

    It records the model's output only if no layer's was recorded, as in a compiled model.
    """

    @dynamo_skip_frame
    def hook(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        before = monitor.activations
        before_forward()
        output = inner(module, *args, **kwargs)
        if records_output and monitor.activations == before:
            output_site.record(output)
        output_site.record_loss_in(output)
        monitor.end_forward()
        gradients.refresh()  # FSDP makes its gathered parameters during the first call.
        return output

    return hook
