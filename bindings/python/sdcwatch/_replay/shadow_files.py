"""Lets a script believe that it writes, while all that it writes goes to a scratch folder.

This protects nothing: `landlock` does that. It only keeps the script from failing at its first log.
"""

import builtins
import contextlib
import functools
import io
import os
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

_MOST_BYTES_COPIED = 1 << 30
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_real_lstat, _real_mkdir, _real_open = os.lstat, os.mkdir, io.open


def _exists(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return bool(_real_lstat(path))
    return False


class ShadowFiles:
    """Each path that is written gets a *shadow* under `folder`, which reads then find."""

    def __init__(self, folder: Path, writable: Iterable[Path]) -> None:
        self._folder = str(folder)
        self._writable = tuple(f"{each}/" for each in writable)
        self._removed: set[str] = set()

    def install(self) -> None:
        """Patches Python's file functions for good."""
        for module in (builtins, io):
            self._wrap(module, "open", self._open)
        self._wrap(os, "open", self._open_descriptor)
        self._wrap(os, "mkdir", self._mkdir)
        self._wrap(
            torch, "save", lambda save, value, f, *a, **k: save(value, self._written(f), *a, **k)
        )
        for name in ("stat", "lstat", "access", "listdir", "scandir", "readlink"):
            self._wrap(os, name, self._read)
        for name in ("chmod", "utime", "truncate"):
            self._wrap(
                os, name, lambda call, path, *a, **k: call(self._written(path, True), *a, **k)
            )
        for name in ("remove", "unlink", "rmdir"):
            self._wrap(os, name, self._remove)
        for name in ("rename", "replace", "link"):
            self._wrap(os, name, self._move)
        self._wrap(
            os, "symlink", lambda call, to, path, *a, **k: call(to, self._written(path), *a, **k)
        )

    @staticmethod
    def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
        original = getattr(module, name)
        # Unlike a function, a partial does not become a method if a class stores it.
        setattr(module, name, functools.wraps(original)(functools.partial(wrapper, original)))

    def _protected(self, path: Any, dir_fd: int | None = None) -> str | None:
        """The absolute path. None for a descriptor, or a place that may really be written."""
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        above = "" if dir_fd is None else os.readlink(f"/proc/self/fd/{dir_fd}")
        whole = os.path.abspath(os.path.join(above, os.fsdecode(path)))
        return None if f"{whole}/".startswith(self._writable) else whole

    def _written(self, path: Any, keeps_content: bool = False, dir_fd: int | None = None) -> Any:
        if (whole := self._protected(path, dir_fd)) is None:
            return path
        shadow = self._folder + whole
        os.makedirs(os.path.dirname(shadow), exist_ok=True)
        if keeps_content and not _exists(shadow) and _exists(whole):
            if os.path.isdir(whole):
                _real_mkdir(shadow)
            elif _real_lstat(whole).st_size > _MOST_BYTES_COPIED:
                raise PermissionError(
                    f"a replay may not change {whole}, and it is too large to copy"
                )
            else:
                with _real_open(whole, "rb") as source, _real_open(shadow, "wb") as copy:
                    shutil.copyfileobj(source, copy)
        return shadow

    def _seen(self, path: Any, dir_fd: int | None = None) -> Any:
        whole = self._protected(path, dir_fd)
        if whole is None or not _exists(shadow := self._folder + whole):
            return path
        return path if os.path.isdir(shadow) and _exists(whole) else shadow

    def _read(self, call: Any, path: Any = ".", *args: Any, **kwargs: Any) -> Any:
        return call(self._seen(path, kwargs.get("dir_fd")), *args, **kwargs)

    def _open(self, call: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_written = not set(mode).isdisjoint("wax+")
        place = self._written(file, "r" in mode) if is_written else self._seen(file)
        return call(place, mode, *args, **kwargs)

    def _open_descriptor(self, call: Any, path: Any, flags: int, *args: Any, **kwargs: Any) -> Any:
        folder = kwargs.get("dir_fd")
        keeps_content = not flags & (os.O_TRUNC | os.O_APPEND)
        place = (
            self._written(path, keeps_content, folder)
            if flags & _WRITES
            else self._seen(path, folder)
        )
        return call(place, flags, *args, **kwargs)

    def _mkdir(self, call: Any, path: Any, *args: Any, **kwargs: Any) -> None:
        whole = self._protected(path, kwargs.get("dir_fd"))
        if whole in self._removed:
            self._removed.remove(whole)
        elif whole is not None and _exists(whole):
            raise FileExistsError(17, "File exists", path)
        else:
            call(self._written(path, dir_fd=kwargs.get("dir_fd")), *args, **kwargs)

    def _remove(self, call: Any, path: Any, **kwargs: Any) -> None:
        whole = self._protected(path, kwargs.get("dir_fd"))
        if whole is not None and _exists(whole):
            self._removed.add(whole)
        else:
            call(self._seen(path, kwargs.get("dir_fd")), **kwargs)

    def _move(self, call: Any, source: Any, target: Any, **kwargs: Any) -> None:
        call(self._written(source, True), self._written(target), **kwargs)
