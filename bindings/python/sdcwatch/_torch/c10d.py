"""Hooks c10d. The extension sees its ops, and this tells it of the calls that are none."""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .. import _C
from .._runtime.recorder import RankRecorder
from .patching import Patches


def hook(patches: Patches, recorder: RankRecorder) -> None:
    def start_coalescing(original: Callable[..., Any], /, *args: Any) -> None:
        original(*args)
        _C.start_coalescing()

    def end_coalescing(original: Callable[..., Any], /, *args: Any) -> Any:
        try:
            work = original(*args)
        except BaseException:
            _C.end_coalescing(None, False)
            raise
        return _C.end_coalescing(work, True)

    def abort(original: Callable[..., Any], /, *args: Any) -> Any:
        if recorder.monitor is not None:
            recorder.monitor.note_abort()
        return original(*args)

    if dist.is_available():
        _C.hook_collectives()
        patches.wrap(dist.ProcessGroup, "_start_coalescing", start_coalescing)
        patches.wrap(dist.ProcessGroup, "_end_coalescing", end_coalescing)
        patches.wrap(dist.ProcessGroup, "abort", abort)
