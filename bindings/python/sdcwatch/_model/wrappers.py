"""Sees through the wrappers that frameworks and the compiler put around modules."""

import gc
from collections.abc import Iterator

from torch import nn

from .._frameworks import FRAMEWORKS
from .._torch.internals import WRAPPER_KEYS
from .._torch.module_hooks import is_compiled_in_place
from .._torch.patching import instances_of, lookup


def wrapped_key(module: nn.Module) -> str | None:
    """The name of the child that a wrapper wraps. None for a module that is no wrapper."""
    for framework in FRAMEWORKS:
        if framework.is_wrapper(module):
            return "module"
    return next((key for key in WRAPPER_KEYS if key in module._modules), None)


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Unlike `named_children`, it gives a shared child under each of its names."""
    return ((key, child) for key, child in module._modules.items() if child is not None)


def unwrap(module: nn.Module) -> nn.Module:
    while (key := wrapped_key(module)) and (inner := module._modules.get(key)) is not None:
        module = inner
    return module


def outermost(module: nn.Module) -> nn.Module:
    """The wrapper that holds `module`, where a job calls a model or its parts past the wrapper, as
    pipeline schedules do. Without such a wrapper, it is `module` itself.

    It searches the heap, since a module does not know its parents.
    """
    found = (lookup(*place) for framework in FRAMEWORKS for place in framework.bypassed_wrappers)
    kinds = tuple(kind for kind in found if isinstance(kind, type))
    if not kinds or isinstance(module, kinds) or not _holders(module, kinds):
        return module
    gc.collect()  # A discarded wrapper must not count.
    return max(_holders(module, kinds), key=lambda w: len(list(w.modules())), default=module)


def _holders(module: nn.Module, kinds: tuple[type, ...]) -> list[nn.Module]:
    made = (wrapper for wrapper in instances_of(kinds) if "_modules" in vars(wrapper))
    return [wrapper for wrapper in made if any(part is module for part in wrapper.modules())]


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, but a wrapper and the module that it wraps have the same name."""
    yield name, module
    inner = wrapped_key(module)
    for key, child in children(module):
        yield from walk(child, name if key == inner else f"{name}.{key}".lstrip("."))


def is_compiled(module: nn.Module) -> bool:
    """Whether a compiled wrapper hides the calls of the model inside it."""
    while (key := wrapped_key(module)) and (inner := module._modules.get(key)) is not None:
        if key == "_orig_mod" or is_compiled_in_place(module):
            return True
        module = inner
    return False
