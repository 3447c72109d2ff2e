"""Logs where a job's checkpoints are, and keeps a faulty job from overwriting a good one.

The wrappers of the savers report here. Renames are heard through Python's `os.rename` audit event,
which `os.replace`, `shutil.move` and `pathlib` raise too, so nothing in `os` is patched.
"""

import contextlib
import functools
import io
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

from _sdcwatch_loads import path_of
from torch import nn

from .. import _C
from .._C import Extent, Saver, Saving
from .._torch.dynamo import dynamo_skip_recursive
from .buffers import BufferedSaves
from .recorder import RankRecorder
from .stop import announce_stop
from .weights_log import WeightsLog

_MAX_ITEMS = 64  # How many items of each container are searched for weights.
_NO_STAMP = (0, 0, 0)


@dataclass
class Save:
    """One file or folder that this rank is writing, or helps to write."""

    step: int
    saver: Saver
    path: str
    extent: Extent
    is_shared: bool = False  # All ranks fill it, so only rank 0 takes its stamp.
    is_deferred: bool = False
    stamp: tuple[int, int, int] = _NO_STAMP


class CheckpointTracker:
    """Follows the saves of one session. Savers may call it from their own threads."""

    listener: ClassVar["CheckpointTracker | None"] = None  # The one that hears of file events.

    def __init__(
        self, recorder: RankRecorder, weights: WeightsLog, is_weight: Callable[[str], bool]
    ) -> None:
        self.guards_saves = False
        self.buffers = BufferedSaves()
        self._recorder = recorder
        self._weights = weights
        self._is_weight = is_weight
        self._is_open = True
        self._recent: deque[tuple[int, str]] = deque(maxlen=64)  # Each save's step and path.
        # What is saved at or under these paths belongs to their checkpoint: while it is being
        # written (None), or for the rest of the given step.
        self._enclosing: dict[str, int | None] = {}
        self._deferred: dict[object, Save] = {}
        self._growing: list[Save] = []  # Folders that may get more files until the step ends.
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
            raise announce_stop("instead of saving weights that may be tainted")

    @contextlib.contextmanager
    def saving(
        self, saver: Saver, target: Any, extent: Extent = Extent.part, is_shared: bool = False
    ) -> Iterator[Save | None]:
        """The context of a call that writes a checkpoint to `target`, if that is safe."""
        self.stop_if_unsafe()
        save = self.begin(saver, target, extent, is_shared)
        try:
            yield save
        except BaseException:
            self.end(save, has_succeeded=False)
            raise
        self.note_staged(save)
        if save is not None and not save.is_deferred:
            self.end(save)

    def begin(
        self, saver: Saver, target: Any, extent: Extent = Extent.part, is_shared: bool = False
    ) -> Save | None:
        """Logs the start of a save, unless `target` is no path, or is part of another save."""
        with self._recorder.errors_as_gaps:
            monitor = self._recorder.monitor
            if (
                self._is_open
                and monitor
                and (path := _absolute(target))
                and not self.encloses(path)
            ):
                self._enclosing = {
                    p: at for p, at in list(self._enclosing.items()) if at in (None, monitor.step)
                } | {path: None}
                return self._begin(Save(monitor.step, saver, path, extent, is_shared))
        return None

    def encloses(self, target: Any) -> bool:
        path, step = _absolute(target), self._recorder.monitor and self._recorder.monitor.step
        return path is not None and any(
            at in (None, step) and _is_within(path, outer)
            for outer, at in list(self._enclosing.items())
        )

    def note_staged(self, save: Save | None) -> None:
        """Logs the weights, once the saver has read them: damage until then is still in them."""
        if save is not None:
            with self._recorder.errors_as_gaps:
                self._weights.save()

    def defer(self, key: object, save: Save | None) -> None:
        """Keeps a save that goes on in the background, for `take_deferred`."""
        if save is not None:
            save.is_deferred = True
            self._deferred[key] = save

    def take_deferred(self, key: object) -> Save | None:
        return self._deferred.pop(key, None)

    def end(self, save: Save | None, has_succeeded: bool = True, may_grow: bool = False) -> None:
        """Logs the end of a save, and waits briefly until the log has it."""
        if save is None:
            return
        with self._recorder.errors_as_gaps:
            if save.saver == Saver.megatron:  # It is still writing.
                self._enclosing[save.path] = save.step
            else:
                self._enclosing.pop(save.path, None)
            if has_succeeded and self._recorder.monitor is not None:
                is_stamped = not save.is_shared or self._recorder.monitor.rank == 0
                if is_stamped and save.saver != Saver.megatron:
                    save.stamp = _C.stamp_of(os.fsencode(save.path))
                if is_stamped and (may_grow or save.extent == Extent.entry_point):
                    self._growing.append(save)
                self._log(save, Saving.finished)
                _C.await_lineage(self._recorder.monitor)

    def restamp(self, saver: Saver, target: Any) -> None:
        """Logs a folder again, now that a writer in the background has completed it."""
        with self._recorder.errors_as_gaps:
            path = _absolute(target)
            for step, recent in reversed(list(self._recent)):
                if recent == path:
                    return self._restamp(Save(step, saver, recent, Extent.part))

    def note_copy(self, source: Any, target: Any) -> None:
        """Logs that a folder with a recent save has been copied to where the job resumes from."""
        old, new = _absolute(source), _absolute(target)
        steps = [step for step, path in list(self._recent) if old and _is_within(path, old)]
        if steps and new:
            self.end(self._begin(Save(steps[-1], Saver.file, new, Extent.entry_point)))

    def note_buffer(self, buffer: io.BytesIO) -> None:
        """Takes a checkpoint that has been saved to memory, and may be written to a file next."""
        with self._recorder.errors_as_gaps:
            is_enclosed = None in self._enclosing.values()
            if (monitor := self._recorder.monitor) is not None and not is_enclosed:
                self.settle()
                self._weights.save()
                self.buffers.add(monitor.step, buffer)
                self._listen()

    def settle(self, is_step_over: bool = False, of_all_threads: bool = False) -> None:
        """Logs what has come of the latest saves: failed renames, written buffers, added files."""
        self._confirm_renames(of_all_threads)
        if not (self.buffers or self._growing) or (monitor := self._recorder.monitor) is None:
            return
        for buffer, path in self.buffers.take_written():
            self.end(self._begin(Save(buffer.step, Saver.file, path, Extent.part)))
        for save in list(self._growing):
            self._restamp(save)
        if is_step_over:
            self._growing.clear()
            self.buffers.end_step(monitor.step)

    def before_file_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        with self._recorder.errors_as_gaps:
            if event == "os.rename":
                self._before_rename(*arguments)
            elif self.buffers and (path := _absolute(arguments[0])):
                self.buffers.note_opened(path)

    def _begin(self, save: Save) -> Save:
        self._confirm_renames()
        self._recent.append((save.step, save.path))
        self._log(save, Saving.begun)
        self._listen()
        return save

    def _listen(self) -> None:
        CheckpointTracker.listener = self
        _add_audit_hook()

    def _restamp(self, save: Save) -> None:
        stamp = _C.stamp_of(os.fsencode(save.path))
        if stamp not in (save.stamp, _NO_STAMP):
            self._log(save, Saving.begun)
            save.stamp = stamp
            self._log(save, Saving.finished)

    def _before_rename(self, source: Any, destination: Any, *folder_descriptors: int) -> None:
        """Follows a checkpoint that is renamed, as one saved under a temporary name is.

        The move is logged before it happens, since the job may be killed just after it.
        """
        self._confirm_renames()
        old, new = _absolute(source), _absolute(destination)
        if old is None or new is None or max(folder_descriptors) >= 0:
            return
        self.buffers.note_renamed(old, new)
        is_saved = any(_is_within(path, old) for _, path in list(self._recent))
        if is_saved and (identity := _identity(old)):
            self._move(old, new)
            self._unconfirmed[threading.get_ident()] = old, new, identity

    def _confirm_renames(self, of_all_threads: bool = False) -> None:
        """Logs the reverse of a rename that has failed. Another thread's may still be under way."""
        if self._unconfirmed:
            for thread in list(self._unconfirmed) if of_all_threads else [threading.get_ident()]:
                rename = self._unconfirmed.pop(thread, None)
                if rename is not None and _identity(rename[0]) == rename[2]:
                    self._move(rename[1], rename[0])

    def _move(self, old: str, new: str) -> None:
        for index, (step, path) in enumerate(list(self._recent)):
            if _is_within(path, old):
                self._recent[index] = step, new + path[len(old) :]
        assert self._recorder.monitor is not None
        self._log(
            Save(self._recorder.monitor.step, Saver.file, new, Extent.part), Saving.moved, old
        )

    def _log(self, save: Save, state: Saving, old: str = "") -> None:
        assert self._recorder.monitor is not None
        stamp = save.stamp if state == Saving.finished else _NO_STAMP
        names = os.fsencode(save.path), os.fsencode(old)
        _C.record_checkpoint(
            self._recorder.monitor, save.step, save.saver, state, stamp, *names, save.extent
        )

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
    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (listener := CheckpointTracker.listener) is not None:
            listener.before_file_event(event, arguments)

    _C.add_file_hook(hook)


def _absolute(target: Any) -> str | None:
    path = path_of(target)
    return path and path.rstrip("/")


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _identity(path: str) -> tuple[int, int, int] | None:
    """Tells the file that is at `path` from one that is put there later. None if there is none."""
    with contextlib.suppress(OSError):
        status = os.lstat(path)
        return status.st_dev, status.st_ino, status.st_mtime_ns
    return None
