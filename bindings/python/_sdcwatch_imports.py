"""Hooks on imports. It lies outside the package, since `_sdcwatch_boot` must not import that."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

try:
    STARTED_IN: str | None = os.getcwd()  # Before the script can change it, as Hydra does.
except OSError:
    STARTED_IN = None


class ImportHooks:
    """A finder for `sys.meta_path` that calls back before or after the named modules' imports.

    It finds nothing itself, and leaves the loading to the other finders.
    """

    def __init__(
        self,
        after: dict[str, Callable[[ModuleType], None]],
        before: dict[str, Callable[[], None]] | None = None,
    ) -> None:
        self._callbacks = after
        self._before = before or {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in self._before:
            self._before[name]()
        callback = self._callbacks.pop(name, None)
        if callback is None:
            return None
        from importlib.util import find_spec

        try:
            spec = find_spec(name)
        finally:
            self._callbacks[name] = callback  # Looking for a module is not yet importing it.
        loader: Any = spec and spec.loader
        if not hasattr(loader, "exec_module") or not hasattr(loader, "__dict__"):
            return spec
        run = loader.exec_module

        def run_and_call_back(module: ModuleType) -> None:
            run(module)
            if module.__name__ == name:
                try:
                    callback(module)
                except Exception as error:
                    print(f"sdcwatch: warning: cannot hook {name}: {error!r}", file=sys.stderr)

        loader.exec_module = run_and_call_back
        return spec
