"""Logs where a job's checkpoints are, and keeps a faulty job from overwriting a good one.

The wrappers of the savers report here. Renames are heard through Python's `os.rename` audit event,
which `os.replace`, `shutil.move` and `pathlib` raise too, so nothing in `os` is patched.
"""

import contextlib
import functools
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from itertools import islice
from typing import Any, ClassVar

from torch import nn

from .._C import Saver, Saving, add_rename_hook
from .._torch.dynamo import dynamo_skip_recursive
from .recorder import RankRecorder
from .stop import announce_stop

_MAX_ITEMS = 64  # How many items of each container are searched for weights.


class CheckpointTracker:
    """Follows the saves of one session. Savers may call it from their own threads."""

    listener: ClassVar["CheckpointTracker | None"] = None  # The one that hears of renames.

    def __init__(self, recorder: RankRecorder, is_weight: Callable[[str], bool]) -> None:
        self.guards_saves = False
        self._recorder = recorder
        self._is_weight = is_weight
        self._is_open = True
        self._recent: deque[tuple[int, str]] = deque(maxlen=64)  # Each save's step and path.
        # Files that are saved in these folders belong to the folder's checkpoint: while it is being
        # written (None), or for the rest of the given step.
        self._folders: dict[str, int | None] = {}
        # Each thread's last logged rename, if it may yet have failed: from, to, and the file's id.
        self._unconfirmed: dict[int, tuple[str, str, object]] = {}

    def close(self) -> None:
        CheckpointTracker.listener, self._is_open = None, False

    def last_before(self, step: int) -> dict[str, Any] | None:
        """The newest checkpoint from which `step` can be reached, for a capture's manifest."""
        for at, path in reversed(list(self._recent)):
            if at <= step:
                return {"step": at, "path": os.fsencode(path).decode(errors="replace")}
        return None

    def holds_state(self, value: Any, depth: int = 3) -> bool:
        """Whether `value` has weights or an optimizer's state, and not just any tensors."""
        with self._recorder.errors_as_gaps:
            return self._is_open and self._holds_state(value, depth)
        return False

    def stop_if_unsafe(self) -> None:
        """Raises `Stopped` if the job is to stop for a proven fault.

        The ranks stop together some steps after a proof, and a checkpoint may be due in between.
        """
        if self.guards_saves and not self._recorder.may_checkpoint():
            raise announce_stop("before it overwrites a checkpoint")

    def run(self, saver: Saver, target: Any, save: Callable[[], Any]) -> Any:
        """Calls `save`, if that is safe, and logs that it writes a checkpoint to `target`."""
        self.stop_if_unsafe()
        end_save, has_succeeded = self.begin(saver, target), False
        try:
            result, has_succeeded = save(), True
            return result
        finally:
            end_save(has_succeeded)

    def begin(self, saver: Saver, target: Any) -> Callable[[bool], None]:
        """Logs the start of a save, and returns what to call with whether it has succeeded.

        Nothing is logged if `target` is no path, or is part of a checkpoint that has begun.
        """
        with self._recorder.errors_as_gaps:
            monitor = self._recorder.monitor
            if self._is_open and monitor and isinstance(target, str | bytes | os.PathLike):
                path, step = _absolute(target), monitor.step
                folders = {f: at for f, at in list(self._folders.items()) if at in (None, step)}
                if not any(_is_within(path, folder) for folder in folders):
                    if saver != Saver.file:
                        self._folders = folders | {path: None}
                    self.confirm_renames()
                    self._recent.append((step, path))
                    self._log(step, saver, Saving.begun, path)
                    CheckpointTracker.listener = self
                    _add_audit_hook()
                    return functools.partial(self._end, step, saver, path)
        return lambda has_succeeded: None

    def before_rename(self, source: Any, destination: Any, *folder_descriptors: int) -> None:
        """Follows a checkpoint that is renamed, as one saved under a temporary name is.

        The move is logged before it happens, since the job may be killed just after it.
        """
        with self._recorder.errors_as_gaps:
            self.confirm_renames()
            old, new = _absolute(source), _absolute(destination)
            is_saved = any(_is_within(path, old) for _, path in list(self._recent))
            if is_saved and max(folder_descriptors) < 0 and (identity := _identity(old)):
                self._move(old, new)
                self._unconfirmed[threading.get_ident()] = old, new, identity

    def confirm_renames(self, of_all_threads: bool = False) -> None:
        """Logs the reverse of a rename that has failed. Another thread's may still be under way."""
        if self._unconfirmed:
            for thread in list(self._unconfirmed) if of_all_threads else [threading.get_ident()]:
                rename = self._unconfirmed.pop(thread, None)
                if rename is not None and _identity(rename[0]) == rename[2]:
                    self._move(rename[1], rename[0])

    def _end(self, step: int, saver: Saver, path: str, has_succeeded: bool) -> None:
        size = modified_ns = 0
        if saver == Saver.file:  # The judge notices a later change of the file by these two.
            with contextlib.suppress(OSError):
                status = os.stat(path)
                size, modified_ns = status.st_size, max(0, status.st_mtime_ns)
        elif saver == Saver.megatron:  # It is still writing.
            self._folders[path] = step
        else:
            self._folders.pop(path, None)
        if has_succeeded:
            self._log(step, saver, Saving.finished, path, size, modified_ns)

    def _move(self, old: str, new: str) -> None:
        for index, (step, path) in enumerate(list(self._recent)):
            if _is_within(path, old):
                self._recent[index] = step, new + path[len(old) :]
        assert self._recorder.monitor is not None
        self._log(self._recorder.monitor.step, Saver.file, Saving.moved, new, old=old)

    def _log(
        self,
        step: int,
        saver: Saver,
        state: Saving,
        path: str,
        size: int = 0,
        modified_ns: int = 0,
        old: str = "",
    ) -> None:
        assert self._recorder.monitor is not None
        names = os.fsencode(path), os.fsencode(old)
        self._recorder.monitor.note_checkpoint(step, saver, state, size, modified_ns, *names)

    def _holds_state(self, value: Any, depth: int) -> bool:
        if isinstance(value, nn.Module):
            return True
        if isinstance(value, Mapping):
            keys = [key for key in islice(value, _MAX_ITEMS) if isinstance(key, str)]
            if "param_groups" in keys or any(map(self._is_weight, keys)):
                return True
            value = list(islice(value.values(), _MAX_ITEMS))
        items = value[:_MAX_ITEMS] if depth != 0 and isinstance(value, list | tuple) else ()
        return any(self._holds_state(item, depth - 1) for item in items)


@functools.cache
def _add_audit_hook() -> None:
    """An audit hook cannot be removed, so there is one for the process, from its first save on."""

    @dynamo_skip_recursive
    def hook(*args: Any) -> None:
        if (listener := CheckpointTracker.listener) is not None:
            listener.before_rename(*args)

    add_rename_hook(hook)


def _absolute(path: Any) -> str:
    name = os.fsdecode(path)
    return name if "://" in name else os.path.abspath(name)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _identity(path: str) -> tuple[int, int, int] | None:
    """Tells the file that is at `path` from one that is put there later. None if there is none."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return status.st_dev, status.st_ino, status.st_mtime_ns
    return None
