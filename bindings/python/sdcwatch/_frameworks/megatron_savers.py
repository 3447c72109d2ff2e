"""Follows the checkpoints of Megatron-Core's `dist_checkpointing`, and of its async writer."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from .._C import Saver
from .._torch.patching import Original, Patch, Session, argument, lookup
from .._torch.savers import saver

_PACKAGE = "megatron.core.dist_checkpointing"
_COMMON = "strategies.common.TorchCommonSaveStrategy"
_SHARDED = "strategies.torch.TorchDistSaveShardedStrategy"
_WRITERS = (
    f"{_PACKAGE}.strategies.filesystem_async",  # Older releases have a copy of their own.
    "nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async",
)


def _begin_save(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this first in a save. Another process may finish the writing, so the save
    is logged as ended at once, and the judge looks for Megatron's own marker file."""
    folder = argument(args, kwargs, 2, "checkpoint_dir")
    with session.checkpoints.saving(Saver.megatron, folder, is_shared=True):
        return original(*args, **kwargs)


def _save_at_once(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result = _begin_save(session, original, *args, **kwargs)
    if _is_first_rank(session):
        session.checkpoints.restamp(Saver.megatron, argument(args, kwargs, 2, "checkpoint_dir"))
    return result


def _prepare_writing(
    session: Session, original: Original, writer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """An async save of Megatron-FSDP uses this writer alone. Rank 0 will complete the folder."""
    checkpoints, folder = session.checkpoints, getattr(writer, "checkpoint_dir", None)
    with checkpoints.saving(Saver.torch_distributed, folder, is_shared=True) as save:
        if _is_first_rank(session):
            checkpoints.defer(id(writer), save)
        return original(writer, *args, **kwargs)


def _finish_writing(
    session: Session, original: Original, writer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    result = original(writer, *args, **kwargs)
    if (save := session.checkpoints.take_deferred(id(writer))) is not None:
        session.checkpoints.end(save)
    else:
        session.checkpoints.restamp(Saver.megatron, getattr(writer, "checkpoint_dir", None))
    return result


def _is_first_rank(session: Session) -> bool:
    return getattr(session.recorder.monitor, "rank", None) == 0


def _has_common_strategy() -> bool:
    """In older releases, such as 0.16, a strategy of its own first saves what is not sharded."""
    return lookup(_PACKAGE, _COMMON) is not None


def _has_one_strategy() -> bool:
    return not _has_common_strategy()


def _writer_patches(module: str) -> Iterator[Patch]:
    """Where the writer has `_finish`, as in nvidia-resiliency-ext 0.7, saves bypass `finish`."""

    def patch(method: str, wrapper: Original) -> Patch:
        return saver(module, f"FileSystemWriterAsync.{method}", wrapper, "Megatron's async writer")

    def has_inner_finish() -> bool:
        return lookup(module, "FileSystemWriterAsync._finish") is not None

    yield patch("prepare_write_data", _prepare_writing)
    yield replace(patch("_finish", _finish_writing), condition=has_inner_finish)
    yield replace(patch("finish", _finish_writing), condition=lambda: not has_inner_finish())


def _strategy_patch(path: str, wrapper: Original, condition: Callable[[], bool]) -> Patch:
    return replace(saver(_PACKAGE, path, wrapper, "Megatron"), condition=condition)


SAVERS = (
    _strategy_patch(f"{_COMMON}.save_common", _begin_save, _has_common_strategy),
    _strategy_patch(f"{_SHARDED}.save", _save_at_once, _has_one_strategy),
    _strategy_patch(f"{_SHARDED}.async_save", _begin_save, _has_one_strategy),
    *(patch for module in _WRITERS for patch in _writer_patches(module)),
)
