"""Declares and applies monkey-patches, without importing any library that the job has not.

Note [Patches]
Each function that sdcwatch wraps in another library is one `Patch`, declared beside its wrapper.
`_runtime/patch_table.py` collects them, and a session's `Patcher` applies each one as soon as its
module is loaded. If that module lacks the target, as after a rename, the log gets a gap that names
it. A wrapper must pass on whatever arguments it is given, and learn what it needs from those alone.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

from _sdcwatch_imports import ImportHooks
from torch.compiler import is_dynamo_compiling

from .dynamo import dynamo_skip_frame

if TYPE_CHECKING:
    from .._runtime.session import Session as Session
else:
    Session = Any  # Wrappers name it in their annotations, but its module imports theirs.

Original = Callable[..., Any]  # The function that a wrapper stands in for.


def lookup(module: str, path: str) -> Any:
    """The attribute at the dotted `path` of a module, or None if it is absent or not imported."""
    found: Any = sys.modules.get(module)
    for name in path.split(".") if found is not None else ():
        found = getattr(found, name, None)
    return found


def is_instance(value: object, module: str, path: str) -> bool:
    """`isinstance`, for a class of a library that the job may not have imported."""
    cls = lookup(module, path)
    return isinstance(cls, type) and isinstance(value, cls)


def instances_of(kinds: Sequence[type]) -> list[Any]:
    """The live objects of these Python classes and their subclasses. It searches the heap."""
    classes = {cls for kind in kinds for cls in (kind, *_subclasses(kind))}
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def argument(args: Sequence[Any], kwargs: Mapping[str, Any], index: int, name: str) -> Any:
    """An argument of a wrapped call, whether it was given by position or by name, or else None."""
    return args[index] if index < len(args) else kwargs.get(name)


@dataclass(frozen=True)
class Patch:
    """One function of another library that sdcwatch wraps while a watcher is open."""

    # A public module. Private submodules belong in `path`, so that their renaming is noticed too.
    module: str
    path: str
    # Called as `wrapper(session, original, *args, **kwargs)`. With None, the target is not wrapped:
    # sdcwatch uses it in another way, and only its absence is reported.
    wrapper: Callable[..., Any] | None
    lost: str  # What happens without it. It completes "... is missing, so".
    with_overrides: bool = False  # Also wrap the method in each subclass that overrides it.
    needs: tuple[str, ...] = ()  # Other paths in the module, without which it must not be applied.
    condition: Callable[[], bool] = lambda: True  # False where this version has no use for it.

    def missing(self) -> str | None:
        """The full name of what the loaded module lacks, if anything."""
        absent = (p for p in (self.path, *self.needs) if not callable(lookup(self.module, p)))
        return next((f"{self.module}.{path}" for path in absent), None)

    def places(self) -> list[tuple[Any, str]]:
        """The modules or classes in which to replace the target, each with the attribute's name."""
        parent, _, name = self.path.rpartition(".")
        owner: Any = lookup(self.module, parent) if parent else sys.modules[self.module]
        children = _subclasses(owner) if self.with_overrides else ()
        return [(owner, name), *((child, name) for child in children if name in vars(child))]


class Patcher:
    """Keeps a table of patches applied for one session, until `close`. See Note [Patches]."""

    def __init__(
        self, session: object, table: Sequence[Patch], note_gap: Callable[[str], None]
    ) -> None:
        self._session = session
        self._table = table
        self._note_gap = note_gap
        self._is_open = False
        # For each place: what it held (None if it inherited the method), and what it holds now.
        self._replaced: dict[tuple[Any, str], tuple[Any, Any]] = {}
        self._import_hooks = ImportHooks({patch.module: self.apply for patch in table})

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle copies a script's own classes with their wrapped methods, and so reaches
        this object. The copy is closed, which makes those methods call straight through."""
        return Patcher, (None, (), print)

    def open(self) -> None:
        """Applies the table to the loaded modules, and to the others when they are imported."""
        self._is_open = True
        sys.meta_path.insert(0, self._import_hooks)
        self.apply()

    def apply(self, just_imported: ModuleType | None = None) -> None:
        """Applies what is not yet applied. Call it again to reach subclasses defined since."""
        for patch in self._table if self._is_open else ():
            module = sys.modules.get(patch.module)
            # A module that is halfway through its import lacks names that it will soon have.
            is_importing = getattr(getattr(module, "__spec__", None), "_initializing", False)
            if module is None or (is_importing and module is not just_imported):
                continue
            try:
                self._apply(patch)
            except Exception as error:
                target = f"{patch.module}.{patch.path}"
                self._note_gap(f"{target} cannot be hooked, so {patch.lost}: {error!r}")

    def close(self) -> None:
        """Restores the originals. A wrapper that someone has kept or wrapped becomes inert."""
        self._is_open = False
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._import_hooks)
        for (owner, name), (stored, patched) in self._replaced.items():
            if vars(owner).get(name) is patched:
                delattr(owner, name) if stored is None else setattr(owner, name, stored)
        self._replaced.clear()

    def _apply(self, patch: Patch) -> None:
        if not patch.condition():
            return
        if (missing := patch.missing()) is not None:
            self._note_gap(f"{missing} is missing, so {patch.lost}")
        elif patch.wrapper is not None:
            for place in patch.places():
                if place not in self._replaced:
                    self._wrap(*place, dynamo_skip_frame(patch.wrapper))

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        stored, original = vars(owner).get(name), getattr(owner, name)

        @functools.wraps(original)
        @dynamo_skip_frame
        def patched(*args: Any, **kwargs: Any) -> Any:
            # Dynamo traces the original alone, and so builds the graphs of an unwatched job.
            if is_dynamo_compiling() or not self._is_open:
                return original(*args, **kwargs)
            return wrapper(self._session, original, *args, **kwargs)

        # Pickle finds a function by these two names, which must lead back to this very object.
        is_class = isinstance(owner, type)
        patched.__module__ = owner.__module__ if is_class else owner.__name__
        patched.__qualname__ = f"{owner.__qualname__}.{name}" if is_class else name
        setattr(owner, name, patched)
        self._replaced[owner, name] = stored, patched


def _subclasses(cls: Any) -> Iterator[type]:
    for child in cls.__subclasses__():
        yield child
        yield from _subclasses(child)
