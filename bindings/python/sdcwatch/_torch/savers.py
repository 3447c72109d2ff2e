"""Wraps `torch.save`, safetensors, fsspec and `torch.distributed.checkpoint`, to see what is saved.

Scripts import those functions by name, often before watching starts, so wrapping them would miss
the calls. Each looks up a helper whenever it is called, and the helper is wrapped instead.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from _sdcwatch_loads import path_of

from .._C import Saver
from .patching import Original, Patch, Session, argument


@dataclass
class _OpenFile:
    """A file that `torch.save` has opened. One helper is given its path, and another its data."""

    target: Any
    is_checkpoint: bool = False
    save: Any = None

    @property
    def is_buffer(self) -> bool:
        return isinstance(self.target, io.BytesIO) and not hasattr(self.target, "fs")


_open_files: dict[int, _OpenFile] = {}  # By the id of torch's writer.


def _open_zipfile(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    file = _OpenFile(argument(args, kwargs, 0, "name_or_buffer"))
    if not file.is_buffer:
        session.checkpoints.stop_if_unsafe()  # Before opening the file empties it.
    return _track(session, file, original(*args, **kwargs))


@contextlib.contextmanager
def _track(session: Session, file: _OpenFile, opener: Any) -> Iterator[Any]:
    try:
        with opener as writer:
            _open_files[id(writer)] = file
            try:
                yield writer
            finally:
                del _open_files[id(writer)]
    except BaseException:
        session.checkpoints.end(file.save, has_succeeded=False)
        raise
    if file.is_buffer and file.is_checkpoint:
        session.checkpoints.note_buffer(file.target)
    session.checkpoints.note_staged(file.save)
    session.checkpoints.end(file.save)


def _write_zipfile(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if (file := _open_files.get(id(argument(args, kwargs, 1, "zip_file")))) is not None:
        file.is_checkpoint = session.checkpoints.holds_state(argument(args, kwargs, 0, "obj"))
        if file.is_checkpoint and file.is_buffer:
            session.checkpoints.stop_if_unsafe()
        elif file.is_checkpoint:
            file.save = session.checkpoints.begin(Saver.file, file.target)
    return original(*args, **kwargs)


def _safetensors(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    is_checkpoint = session.checkpoints.holds_state(argument(args, kwargs, 0, "tensor_dict"), 0)
    path = argument(args, kwargs, 1, "filename") if is_checkpoint else None
    with session.checkpoints.saving(Saver.file, path):
        return original(*args, **kwargs)


def _open_with_fsspec(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A local file raises Python's audit event, but a remote one must be heard of here."""
    file = original(*args, **kwargs)
    if session.checkpoints.buffers and argument(args, kwargs, 2, "mode") == "wb":
        with session.recorder.errors_as_gaps:
            if "://" in (url := path_of(file) or ""):
                session.checkpoints.buffers.note_opened(url, file)
    return file


def _distributed(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    path = getattr(argument(args, kwargs, 1, "storage_writer"), "path", None)
    with session.checkpoints.saving(Saver.torch_distributed, path, is_shared=True):
        return original(*args, **kwargs)


def _distributed_async(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The checkpoint holds the weights of this step, however long the writing takes."""
    checkpoints = session.checkpoints
    checkpoints.stop_if_unsafe()
    path = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
    save = checkpoints.begin(Saver.torch_distributed, path, is_shared=True)
    future = original(*args, **kwargs)
    checkpoints.note_staged(save)
    with session.recorder.errors_as_gaps:
        future.add_done_callback(lambda done: checkpoints.end(save, done.exception() is None))
    return future


def saver(module: str, path: str, wrapper: Callable[..., Any], name: str) -> Patch:
    """The patch for a way to save checkpoints, which users know as `name`.

    The wrapper must go through `CheckpointTracker.saving`, or else `stop_if_unsafe` and `begin`.
    """
    return Patch(module, path, wrapper, f"checkpoints saved by {name} are not followed")


_DISTRIBUTED = "torch.distributed.checkpoint"
SAVERS = (
    saver("torch.serialization", "_open_zipfile_writer", _open_zipfile, "torch.save"),
    saver("torch.serialization", "_save", _write_zipfile, "torch.save"),
    saver("safetensors.torch", "serialize_file", _safetensors, "safetensors"),
    saver("fsspec", "AbstractFileSystem.open", _open_with_fsspec, "fsspec"),
    saver(_DISTRIBUTED, "state_dict_saver._save_state_dict", _distributed, _DISTRIBUTED),
    saver(
        _DISTRIBUTED,
        "_async_thread_executor._ThreadBasedAsyncCheckpointExecutor.execute_save",
        _distributed_async,
        "async_save",
    ),
    saver(
        _DISTRIBUTED,
        "_async_process_executor._ProcessBasedAsyncCheckpointExecutor.execute_save",
        _distributed_async,
        "async_save",
    ),
)
