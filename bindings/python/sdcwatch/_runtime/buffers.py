"""Finds the files that a job writes a checkpoint to, after `torch.save` has put it in a buffer."""

import contextlib
import io
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .. import _C

_MAX_BUFFERS = 4
_MAX_FILES = 16
_PATIENCE_STEPS = 64  # For a thread that writes the buffer while training goes on.


@dataclass
class Buffered:
    """A checkpoint in memory. The buffer itself is not kept."""

    step: int
    size: int
    sample: int
    paths: set[str] = field(default_factory=set)  # Where it has been found.


class BufferedSaves:
    """Notes the files that are opened for writing while a buffer waits, and compares them."""

    def __init__(self) -> None:
        self._buffers: deque[Buffered] = deque(maxlen=_MAX_BUFFERS)
        self._paths: deque[str] = deque(maxlen=_MAX_FILES)
        self._remote: deque[tuple[str, Any]] = deque(maxlen=_MAX_FILES)  # With their URLs.

    def __bool__(self) -> bool:
        return bool(self._buffers)

    def add(self, step: int, buffer: io.BytesIO) -> None:
        with buffer.getbuffer() as content:
            self._buffers.append(Buffered(step, len(content), _C.sample_of(content)))
        self._paths.extend(_empty_open_files())

    def note_opened(self, path: str, remote: Any = None) -> None:
        if remote is not None:
            self._remote.append((path, remote))
        elif path not in self._paths:
            self._paths.append(path)

    def note_renamed(self, old: str, new: str) -> None:
        for path in list(self._paths):
            if path == old or path.startswith(old + "/"):
                self.note_opened(new + path[len(old) :])

    def take_written(self) -> Iterator[tuple[Buffered, str]]:
        """The files that have come to hold a buffer. A remote one is known by its size alone."""
        for buffer in list(self._buffers):
            found = [url for url, file in list(self._remote) if _size_written(file) == buffer.size]
            found += [path for path in list(self._paths) if _holds(path, buffer)]
            for path in set(found) - buffer.paths:
                buffer.paths.add(path)
                yield buffer, path
        self._remote.clear()

    def end_step(self, step: int) -> None:
        waiting = [b for b in self._buffers if not b.paths and step < b.step + _PATIENCE_STEPS]
        self._buffers = deque(waiting, maxlen=_MAX_BUFFERS)
        if not waiting:
            self._paths.clear()


def _holds(path: str, buffer: Buffered) -> bool:
    with contextlib.suppress(OSError):
        is_as_long = os.stat(path).st_size == buffer.size
        return is_as_long and _C.stamp_of(os.fsencode(path))[2] == buffer.sample
    return False


def _size_written(file: Any) -> int:
    with contextlib.suppress(OSError, ValueError):
        return int(file.tell())
    return -1


def _empty_open_files() -> Iterator[str]:
    """A script may open the file first, and then fill the buffer."""
    with contextlib.suppress(OSError):
        for entry in os.scandir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                if entry.is_file() and entry.stat().st_size == 0:
                    yield os.readlink(entry.path)
