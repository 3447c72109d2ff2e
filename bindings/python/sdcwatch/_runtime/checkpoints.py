"""Notices the checkpoints that a job saves, and logs where they are."""

import contextlib
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

from _sdcwatch_imports import ImportHooks
from torch import nn

from .._C import Saver, Saving
from .._frameworks import deepspeed
from .._torch.patching import Patches, imported
from .recorder import RankRecorder

_DISTRIBUTED = "torch.distributed.checkpoint"
_MEGATRON = "megatron.core.dist_checkpointing.serialization"
_MAX_KEYS = 64


class CheckpointTracker:
    """Scripts import the savers by name, so it wraps what those look up at each call."""

    def __init__(self, recorder: RankRecorder, is_weight: Callable[[str], bool]) -> None:
        self._recorder = recorder
        self._is_weight = is_weight
        self._patches = Patches()
        self._recent: deque[tuple[int, str]] = deque(maxlen=64)
        self._folders: dict[str, int | None] = {}  # With the step, or None while being written.
        self._finder = ImportHooks(
            dict.fromkeys((_DISTRIBUTED, _MEGATRON, "safetensors.torch"), lambda _: self.hook())
        )
        sys.meta_path.insert(0, self._finder)

    def hook(self) -> None:
        if self._finder not in sys.meta_path:
            return
        wrap, module = self._patches.wrap, sys.modules.get
        wrap(module("torch.serialization"), "_open_zipfile_writer", self._torch_save)
        wrap(module("safetensors.torch"), "serialize_file", self._safetensors)
        wrap(module(f"{_DISTRIBUTED}.state_dict_saver"), "_save_state_dict", self._distributed)
        for way in ("Thread", "Process"):
            place = f"{_DISTRIBUTED}._async_{way.lower()}_executor"
            executor = imported(place, f"_{way}BasedAsyncCheckpointExecutor")
            wrap(executor, "execute_save", self._distributed_async)
        wrap(module(_MEGATRON), "save_preprocess", self._megatron)
        wrap(imported(*deepspeed.ENGINE), "save_checkpoint", self.deepspeed)

    def close(self) -> None:
        self._patches.undo()
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self._finder)

    def last_before(self, step: int) -> dict[str, Any] | None:
        saved = [{"step": at, "path": _text(path)} for at, path in self._recent if at <= step]
        return saved[-1] if saved else None

    def _begin(self, saver: Saver, target: Any) -> Callable[[], None]:
        """Returns what to call once it is all written."""
        with self._recorder:
            monitor = self._recorder.monitor
            if monitor is None or not isinstance(target, str | bytes | os.PathLike):
                return lambda: None
            path, step = _absolute(target), monitor.step
            if any(at in (None, step) and _is_in(path, f) for f, at in list(self._folders.items())):
                return lambda: None
            if saver != Saver.file:
                self._folders = {f: at for f, at in self._folders.items() if at in (None, step)}
                self._folders[path] = None
            self._recent.append((step, path))
            # A careful script saves under another name first.
            self._patches.wrap(os, "rename", self._rename)
            self._patches.wrap(os, "replace", self._rename)
            monitor.note_checkpoint(step, saver, Saving.begun, 0, 0, os.fsencode(path), b"")

            def finish() -> None:
                size = modified = 0
                if saver != Saver.file:
                    self._folders[path] = step if saver == Saver.megatron else -1
                else:
                    with contextlib.suppress(OSError):
                        status = os.stat(path)
                        size, modified = status.st_size, max(0, status.st_mtime_ns)
                name = os.fsencode(path)
                monitor.note_checkpoint(step, saver, Saving.finished, size, modified, name, b"")

            return finish
        return lambda: None

    def _around(self, saver: Saver, target: Any, save: Callable[[], Any]) -> Any:
        before = set(self._folders)
        finish = self._begin(saver, target)
        try:
            result = save()
        except BaseException:
            self._folders = {f: at for f, at in self._folders.items() if f in before}
            raise
        finish()
        return result

    def _holds_state(self, value: Any, depth: int = 3) -> bool:
        """Weights or an optimizer's state, and not just any tensors."""
        if isinstance(value, nn.Module):
            return True
        if isinstance(value, Mapping):
            keys = [key for key in islice(value, _MAX_KEYS) if isinstance(key, str)]
            if "param_groups" in keys or any(map(self._is_weight, keys)):
                return True
            value = list(islice(value.values(), _MAX_KEYS))
        items = value[:_MAX_KEYS] if depth != 0 and isinstance(value, list | tuple) else ()
        return any(self._holds_state(item, depth - 1) for item in items)

    def _torch_save(self, original: Callable[..., Any], target: Any, /) -> Any:
        @contextlib.contextmanager
        def noted() -> Iterator[Any]:
            finish = self._begin(Saver.file, path)
            with original(target) as opened:
                yield opened
            finish()

        with self._recorder:
            path = (
                target if isinstance(target, str | os.PathLike) else getattr(target, "name", None)
            )
            if isinstance(path, str | os.PathLike) and self._holds_state(_callers("save", "obj")):
                return noted()
        return original(target)

    def _safetensors(
        self, original: Callable[..., Any], tensors: Any, target: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        path = None
        with self._recorder:
            path = target if self._holds_state(tensors, 0) else None
        return self._around(Saver.file, path, lambda: original(tensors, target, *args, **kwargs))

    def _distributed(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        writer = args[1] if len(args) > 1 else kwargs.get("storage_writer")
        path = getattr(writer, "path", None)
        return self._around(Saver.torch_distributed, path, lambda: original(*args, **kwargs))

    def _distributed_async(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """It holds the weights of this step, however long the writing takes."""
        path = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
        finish = self._begin(Saver.torch_distributed, path)
        future = original(*args, **kwargs)
        with self._recorder:
            future.add_done_callback(lambda done: done.exception() is None and finish())
        return future

    def _megatron(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Its writing may end in another process, so its own marker file tells when it has."""
        self._begin(Saver.megatron, _callers("save", "checkpoint_dir"))()
        return original(*args, **kwargs)

    def deepspeed(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        path = None
        with contextlib.suppress(TypeError, KeyError):  # The call itself will say what is wrong.
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            tag = given.get("tag")
            tag = f"global_step{args[0].global_steps}" if tag is None else tag
            path = os.path.join(given["save_dir"], str(tag))
        return self._around(Saver.deepspeed, path, lambda: original(*args, **kwargs))

    def _rename(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        with self._recorder:
            if len(args) == 2 and not any(kwargs.values()) and (monitor := self._recorder.monitor):
                old, new = map(_absolute, args)
                if any(_is_in(path, old) for _, path in list(self._recent)):
                    for index, (step, path) in enumerate(list(self._recent)):
                        if _is_in(path, old):
                            self._recent[index] = step, new + path[len(old) :]
                    names = os.fsencode(new), os.fsencode(old)
                    monitor.note_checkpoint(monitor.step, Saver.file, Saving.moved, 0, 0, *names)
        return result


def _absolute(path: Any) -> str:
    name = os.fsdecode(path)
    return name if "://" in name else os.path.abspath(name)


def _text(path: str) -> str:
    return os.fsencode(path).decode(errors="replace")


def _is_in(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _callers(function: str, variable: str) -> Any:
    """An argument of the saver that is running, which it passes to nothing that can be wrapped."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) and frame.f_code.co_name != function:
        pass
    return frame.f_locals.get(variable) if frame else None
