"""Sees modules being called, with nothing stored in them.

A forward hook would be pickled with its module, refused by `make_graphed_callables`, and traced
into compiled graphs, where a scan changes what is fused and so the job's bits. But
`Module.__call__` first looks at `_compiled_call_impl`, and calls that if it is set. While a watcher
is open that attribute is a descriptor, which answers with a tap for the modules that are watched.
The compiler gets the module's own value, so it builds the graphs that it would have built.

The extension answers for the descriptor once a module is known, so only new ones run its Python.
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

if TYPE_CHECKING:
    from .._capture.capturer import Capturer

_NAME = "_compiled_call_impl"
_CALL = nn.Module._wrapped_call_impl.__code__


class _Taps:
    def __init__(self) -> None:
        self.by_id: dict[int, Callable[..., Any] | None] = {}
        self.alive: dict[int, weakref.ref[nn.Module]] = {}
        self.meet: Callable[[nn.Module], None] = lambda module: None
        self.meet_run_again: Callable[[nn.Module], None] | None = None

    @dynamo_skip_recursive
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        if module is None:
            return None
        if not is_dynamo_compiling():
            tap = self.by_id.get(id(module), self)
            if tap is None and self.meet_run_again and _C.in_unseen_second_forward():
                self.meet_run_again(module)
                tap = self.by_id.get(id(module))
            # Others look at the attribute to learn whether the module is compiled.
            if tap is not None and sys._getframe(1).f_code is _CALL:
                if tap is self and _C.in_training_forward():
                    self.meet(module)
                    tap = self.by_id.get(id(module))
                if tap is not None and tap is not self:
                    return MethodType(tap, module)  # type: ignore[arg-type]
        return module.__dict__.get(_NAME)

    def __set__(self, module: Any, value: Any) -> None:
        module.__dict__[_NAME] = value

    def __delete__(self, module: Any) -> None:
        module.__dict__.pop(_NAME, None)


_taps = _Taps()
_C.install_module_hooks(_Taps, _taps.by_id, _CALL)


def install(meet: Callable[[nn.Module], None]) -> None:
    """`meet(module)` hears of each module that runs in training and has not been `assign`ed."""
    _taps.meet = meet
    setattr(nn.Module, _NAME, _taps)


def seek(meet: Callable[[nn.Module], None] | None) -> None:
    """`meet(module)` hears of each module that checkpointing runs again outside any tap's sight."""
    _taps.meet_run_again = meet
    _C.expect_recompute(meet is not None)


def remove() -> None:
    seek(None)
    setattr(nn.Module, _NAME, None)
    _taps.meet = lambda module: None
    _taps.by_id.clear()
    _taps.alive.clear()


def assign(module: nn.Module, tap: Callable[..., Any] | None) -> None:
    key = id(module)

    @dynamo_skip_recursive
    def drop(_dead: object, by_id: Any = _taps.by_id, alive: Any = _taps.alive) -> None:
        by_id.pop(key, None)
        alive.pop(key, None)

    _taps.by_id[key] = tap
    _taps.alive[key] = weakref.ref(module, drop)


def knows(module: nn.Module) -> bool:
    return id(module) in _taps.by_id


def ignore(module: nn.Module) -> None:
    """Neither it nor its parts are met again. Those that have taps keep them."""
    for part in module.modules():
        if id(part) not in _taps.by_id:
            assign(part, None)


def forget(module: nn.Module) -> None:
    """Undoes `pass_over` for the module itself."""
    if _taps.by_id.get(id(module)) is None:
        _taps.by_id.pop(id(module), None)


@dynamo_skip_frame
def inner_tap(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Tells a model's layers if it is being evaluated, which reentrant checkpointing would hide."""
    was_evaluating = _C.set_evaluating(not _C.in_training_forward())
    try:
        return (module.__dict__.get(_NAME) or module._call_impl)(*args, **kwargs)
    finally:
        _C.set_evaluating(was_evaluating)


def context_tap(capturer: "Capturer", model: int) -> Callable[..., Any]:
    """An `inner_tap` that keeps each call in the rolling context."""
    enter, leave = capturer.enter, capturer.leave

    @dynamo_skip_frame
    def tap(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = enter(model, module, args, kwargs)
        output = inner_tap(module, *args, **kwargs)
        if call is not None:
            leave(call, output)
        return output

    return tap


def model_tap(
    monitor: _C.TorchMonitor,
    site: _C.ActivationSite,
    gradients: _C.Gradients,
    wanted: bool,
    inner: Callable[..., Any],
    note_forward: Callable[[], None],
) -> Callable[..., Any]:
    """It records the model's output only where no layer's could be, as in a compiled model."""

    @dynamo_skip_frame
    def tap(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        before = monitor.activations
        note_forward()
        output = inner(module, *args, **kwargs)
        if wanted and monitor.activations == before:
            site.record(output)
        site.record_loss_in(output)
        monitor.end_forward()
        gradients.refresh()  # FSDP makes its gathered parameters during the first call.
        return output

    return tap
