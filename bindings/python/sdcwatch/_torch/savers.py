"""Wraps `torch.save`, safetensors and `torch.distributed.checkpoint`, to see checkpoints saved.

Scripts import those functions by name, often before watching starts, so wrapping them would miss
the calls. Each looks up a helper whenever it is called, and the helper is wrapped instead.
"""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .._C import Saver
from .patching import Original, Patch, Session, argument


@dataclass
class _OpenFile:
    """A file that `torch.save` has opened. One helper is given its path, and another its data."""

    path: Any
    end_save: Callable[[bool], None] | None = None  # Set once it is known to be a checkpoint.


_open_files: dict[int, _OpenFile] = {}  # By the id of torch's writer.


def _open_zipfile(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    target = argument(args, kwargs, 0, "name_or_buffer")
    if isinstance(target, io.BytesIO):  # As in pickling a tensor.
        return original(*args, **kwargs)
    session.checkpoints.stop_if_unsafe()  # Before opening the file empties it.
    file = _OpenFile(target)
    if not isinstance(target, str | os.PathLike):
        with session.recorder.errors_as_gaps:
            file.path = getattr(target, "name", None)
    return _track(file, original(*args, **kwargs))


@contextlib.contextmanager
def _track(file: _OpenFile, opener: Any) -> Iterator[Any]:
    with opener as writer:
        _open_files[id(writer)] = file
        try:
            yield writer
        finally:
            del _open_files[id(writer)]
    if file.end_save is not None:
        file.end_save(True)


def _write_zipfile(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    file = _open_files.get(id(argument(args, kwargs, 1, "zip_file")))
    if file is not None and session.checkpoints.holds_state(argument(args, kwargs, 0, "obj")):
        file.end_save = session.checkpoints.begin(Saver.file, file.path)
    return original(*args, **kwargs)


def _safetensors(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    is_checkpoint = session.checkpoints.holds_state(argument(args, kwargs, 0, "tensor_dict"), 0)
    path = argument(args, kwargs, 1, "filename") if is_checkpoint else None
    return session.checkpoints.run(Saver.file, path, lambda: original(*args, **kwargs))


def _distributed(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    path = getattr(argument(args, kwargs, 1, "storage_writer"), "path", None)
    return session.checkpoints.run(Saver.torch_distributed, path, lambda: original(*args, **kwargs))


def _distributed_async(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """The checkpoint holds the weights of this step, however long the writing takes."""
    session.checkpoints.stop_if_unsafe()
    path = kwargs.get("checkpoint_id") or getattr(kwargs.get("storage_writer"), "path", None)
    end_save = session.checkpoints.begin(Saver.torch_distributed, path)
    future = original(*args, **kwargs)
    with session.recorder.errors_as_gaps:
        future.add_done_callback(lambda done: end_save(done.exception() is None))
    return future


def saver(module: str, path: str, wrapper: Callable[..., Any], name: str) -> Patch:
    """The patch for a way to save checkpoints, which users know as `name`.

    The wrapper must go through `CheckpointTracker.run`, or else `stop_if_unsafe` and `begin`.
    """
    return Patch(module, path, wrapper, f"checkpoints saved by {name} are not followed")


_DISTRIBUTED = "torch.distributed.checkpoint"
SAVERS = (
    saver("torch.serialization", "_open_zipfile_writer", _open_zipfile, "torch.save"),
    saver("torch.serialization", "_save", _write_zipfile, "torch.save"),
    saver("safetensors.torch", "serialize_file", _safetensors, "safetensors"),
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
