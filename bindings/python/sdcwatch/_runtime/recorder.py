"""This rank's log. It opens late: the device and the first step are known only in training."""

import contextlib
import os
import sys
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from .. import _C
from .._model.ranks import Ranks
from .._torch.dynamo import dynamo_skip_recursive
from .settings import Settings, in_job

# Holds the watched process's id and world size, so that programs which it starts stay out.
_OWNER = "_SDCWATCH_OWNER"


class RankRecorder(contextlib.AbstractContextManager[None]):
    """As a context manager, it times a hook, and turns what goes wrong in it into a gap."""

    def __init__(self, settings: Settings) -> None:
        self.monitor: _C.TorchMonitor | None = None
        self.gpu = -1
        self._settings = settings
        self._groups: dict[tuple[int, ...], _C.Group] = {}
        self._early_gap: str | None = None

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        _C.start_timing(self.monitor, _C.CostPart.other)

    @dynamo_skip_recursive
    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        _C.stop_timing()
        if isinstance(error, Exception):
            self.note_gap(f"a hook has failed ({kind.__name__}: {error})")
        return isinstance(error, Exception)

    def open(self, weights: Iterable[torch.Tensor], steps_taken: int) -> bool:
        """False if the GPU cannot be used. The log is then open for saying so alone."""
        config = self._settings.config
        if in_job():
            config.rank, config.world_size = dist.get_rank(), dist.get_world_size()
        if not self._settings.first_step_given:
            config.first_step = steps_taken
        config.software = _software()
        try:
            self.monitor = _C.TorchMonitor(config, gpu := _gpu_of(weights))
            self.gpu = gpu
        except _C.Error as error:
            self.monitor = _C.TorchMonitor(config, -1)
            self.note_gap(f"not watched: {error}")
            return False
        _C.record_collectives_into(self.monitor)
        os.environ[_OWNER] = f"{os.getpid()} {self.monitor.world_size}"
        _C.verify_for(self.monitor)
        is_missed = not _C.hook_shim() and "transformer_engine" in sys.modules
        if is_missed and config.verify != 0:
            self.note_gap(
                "Transformer Engine's GEMMs are not verified: start the job with sdcwatch run"
            )
        if self._early_gap is not None:
            self.note_gap(self._early_gap)
        return True

    def close(self) -> None:
        if self.monitor is not None:
            _C.record_collectives_into(None)
            _C.verify_for(None)
            self.monitor.close()
            os.environ.pop(_OWNER, None)

    def flush_scans(self) -> None:
        """Before something overwrites tensors whose scans may be waiting, with no trace in them."""
        if self.monitor is not None:
            self.monitor.flush_scans()

    def note_gap(self, what: str) -> None:
        what = what.encode(errors="replace").decode()
        if self.monitor is not None:
            self.monitor.note_unwatched(what)
        elif self._early_gap is None:
            self._early_gap = what
            print(f"sdcwatch: warning: {what}", file=sys.stderr)

    def group_of(self, ranks: Ranks) -> _C.Group:
        assert self.monitor is not None
        if ranks.members is None or len(ranks.members) == self.monitor.world_size:
            return self.monitor.world()
        members = ranks.members or (self.monitor.rank,)
        if members not in self._groups:
            name = f"{len(members)} ranks from {members[0]} to {members[-1]}"
            self._groups[members] = self.monitor.group(name, members)
        return self._groups[members]


class ChargedTo(contextlib.AbstractContextManager[None]):
    """Like the log's own context, for a hook whose time belongs to `part` of the overhead."""

    def __init__(self, recorder: RankRecorder, part: _C.CostPart) -> None:
        self._recorder = recorder
        self._part = part

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        _C.start_timing(self._recorder.monitor, self._part)

    @dynamo_skip_recursive
    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        return self._recorder.__exit__(kind, error, trace)


def _software() -> str:
    names = ("torch", "transformer_engine", "megatron.core", "deepspeed")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    versions["cuda"] = torch.version.cuda
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _gpu_of(weights: Iterable[torch.Tensor]) -> int:
    """Offloaded weights are on the CPU, though the job computes on a GPU."""
    if (on_gpu := next((weight for weight in weights if weight.is_cuda), None)) is not None:
        return on_gpu.get_device()
    in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0
    return torch.cuda.current_device() if in_use else -1
