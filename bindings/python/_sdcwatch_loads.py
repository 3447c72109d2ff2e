"""Notes the files that a process loads tensors from, so that a resumed job can name its checkpoint.

Scripts load before they make an optimizer or call `watch`, so `import sdcwatch` and
`_sdcwatch_boot` install this, for the life of the process. It reads no file, and keeps only names.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_MAX_PATHS = 64
_paths: dict[str, None] = {}  # In order, the latest last.
_is_installed = False


def take() -> list[str]:
    """The first and the latest paths since the last call."""
    paths = list(_paths)
    _paths.clear()
    return paths


def has_any() -> bool:
    return bool(_paths)


def has_sharded_checkpoint() -> bool:
    """Whether `take` would give one of torch.distributed.checkpoint, which loads in place."""
    return bool(_paths) and any(path.endswith("/.metadata") for path in list(_paths))


def path_of(file: Any) -> str | None:
    """The absolute path or the URL of a path, an open file or a file of fsspec."""
    if hasattr(file, "fs") and hasattr(file, "path"):
        url = str(file.fs.unstrip_protocol(file.path))
        return url.removeprefix("file://")
    name = file if isinstance(file, str | bytes | os.PathLike) else getattr(file, "name", None)
    if not isinstance(name, str | bytes | os.PathLike):
        return None
    path = os.fsdecode(name)
    return path if "://" in path else os.path.abspath(path)


def install() -> None:
    """Call it once torch is imported. Without these helpers, only a start's content tells."""
    global _is_installed
    if _is_installed:
        return
    _is_installed = True
    with contextlib.suppress(AttributeError, KeyError):
        serialization: Any = sys.modules["torch.serialization"]
        serialization._open_file_like = _noting(serialization._open_file_like, "name_or_buffer")
    with contextlib.suppress(AttributeError, KeyError):  # safetensors maps its files with this.
        storage = sys.modules["torch.storage"].UntypedStorage
        storage.from_file = staticmethod(_noting(storage.from_file, "filename"))


def _noting(original: Callable[..., Any], keyword: str) -> Callable[..., Any]:
    @functools.wraps(original)
    def note_and_call(*args: Any, **kwargs: Any) -> Any:
        with contextlib.suppress(Exception):
            if args[1:2] != ("wb",):
                _note(args[0] if args else kwargs[keyword])
        return original(*args, **kwargs)

    return note_and_call


def _note(file: Any) -> None:
    # torch.distributed.checkpoint calls `torch.load` on a view of a shard for each tensor.
    if (path := path_of(getattr(file, "base_stream", file))) is None:
        return
    if path.endswith(".distcp"):
        path = f"{path.rpartition('/')[0]}/.metadata"
    _paths.pop(path, None)
    _paths[path] = None
    if len(_paths) > _MAX_PATHS:
        del _paths[list(_paths)[_MAX_PATHS // 2]]
