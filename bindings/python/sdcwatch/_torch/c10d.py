"""Tells the extension of the process-group calls that are no ops, and so miss its kernels."""

from typing import Any

import torch.distributed as dist

from .. import _C
from .patching import Original, Patch, Session


def _start_coalescing(_: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Collectives from here to `_end_coalescing` are launched only then, so their scans wait."""
    result = original(*args, **kwargs)
    _C.start_coalescing()
    return result


def _end_coalescing(_: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    try:
        work = original(*args, **kwargs)
    except BaseException:
        _C.end_coalescing(None, False)
        raise
    return _C.end_coalescing(work, True)


def _abort(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    if session.recorder.monitor is not None:
        session.recorder.monitor.note_abort()
    return original(*args, **kwargs)


_TOO_EARLY = "coalesced collectives may be scanned before they have run"
PATCHES = (
    Patch(
        "torch.distributed",
        "ProcessGroup._start_coalescing",
        _start_coalescing,
        _TOO_EARLY,
        needs=("ProcessGroup._end_coalescing",),
        condition=dist.is_available,
    ),
    Patch(
        "torch.distributed",
        "ProcessGroup._end_coalescing",
        _end_coalescing,
        _TOO_EARLY,
        condition=dist.is_available,
    ),
    Patch(
        "torch.distributed",
        "ProcessGroup.abort",
        _abort,
        "the results of aborted collectives may be taken for faults",
        condition=dist.is_available,
    ),
)
