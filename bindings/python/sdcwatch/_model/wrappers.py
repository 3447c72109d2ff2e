"""Sees through the wrappers that frameworks and the compiler put around modules."""

from collections.abc import Iterator

from torch import nn

from .._frameworks import FRAMEWORKS
from .._torch.internals import WRAPPER_KEYS
from .._torch.module_hooks import is_compiled_in_place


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
