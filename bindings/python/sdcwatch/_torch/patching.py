"""Reaches into other libraries without importing any that the job has not."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.compiler import is_dynamo_compiling

from .dynamo import dynamo_skip_frame


def imported(module: str, name: str) -> Any:
    """A module's attribute, or None."""
    return getattr(sys.modules.get(module), name, None)


def is_a(value: object, module: str, name: str) -> bool:
    kind = imported(module, name)
    return isinstance(kind, type) and isinstance(value, kind)


class Patches:
    """Methods that are wrapped while a watcher is open. Instances stay as they are."""

    def __init__(self) -> None:
        self._made: dict[tuple[type | ModuleType, str], tuple[Any, Any]] = {}

    def wrap(self, kind: type | ModuleType | None, name: str, wrapper: Callable[..., Any]) -> None:
        """Has `wrapper(original, self, ...)` stand in for a method that `kind` itself defines.

        The compiler traces the method as it was.
        """
        if kind is None or name not in vars(kind) or (kind, name) in self._made:
            return
        stored, original = vars(kind)[name], getattr(kind, name)

        dynamo_skip_frame(wrapper)

        @functools.wraps(original)
        @dynamo_skip_frame
        def method(*args: Any, **kwargs: Any) -> Any:
            # Someone may have kept it past `undo`, or wrapped it in turn.
            if is_dynamo_compiling() or (kind, name) not in self._made:
                return original(*args, **kwargs)
            return wrapper(original, *args, **kwargs)

        self._made[kind, name] = stored, method
        setattr(kind, name, method)

    def undo(self) -> None:
        for (kind, name), (stored, method) in self._made.items():
            if vars(kind).get(name) is method:
                setattr(kind, name, stored)
        self._made.clear()
