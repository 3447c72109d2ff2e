"""Owns this rank's monitor, which writes its log, and turns errors in hooks into gaps."""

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
from .store import SpoolUser

# Holds the watched process's id and world size, so that programs which it starts stay out.
_OWNER = "_SDCWATCH_OWNER"
_MAX_EARLY_GAPS = 8


class RankRecorder:
    """Holds the monitor, which is None until training begins: only then are the device and the
    number of the first step known."""

    def __init__(self, settings: Settings) -> None:
        self.monitor: _C.TorchMonitor | None = None
        self.gpu = -1  # The index of the watched GPU, or -1 for none.
        self.errors_as_gaps = ErrorsAsGaps(self, _C.CostPart.other)
        self._settings = settings
        self._spool_user: SpoolUser | None = None
        self._groups: dict[tuple[int, ...], _C.Group] = {}
        self._early_gaps: list[str] = []  # From before the monitor was made.
        self.has_failed_hook = False

    def open(self, weights: Iterable[torch.Tensor], steps_taken: int) -> bool:
        """Makes the monitor. If the GPU cannot be used, it logs why, and returns False."""
        config = self._settings.config
        if in_job():
            config.rank, config.world_size = dist.get_rank(), dist.get_world_size()
            config.launch = _launch_token()
        if not self._settings.first_step_given:
            config.first_step = steps_taken
        config.software = _software()
        if config.store_url:
            with self.errors_as_gaps:
                self._spool_user = SpoolUser(config.store_url, config.out)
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
        lacks_shim = not _C.hook_shim() and "transformer_engine" in sys.modules
        if lacks_shim and config.verify != 0:
            self.note_gap(
                "Transformer Engine's GEMMs are not verified: start the job with sdcwatch run"
            )
        for gap in self._early_gaps:
            self.note_gap(gap)
        return True

    def close(self) -> None:
        if self.monitor is not None:
            _C.record_collectives_into(None)
            _C.verify_for(None)
            _C.follow_writes_for(None)
            self.monitor.close()
            os.environ.pop(_OWNER, None)
        if self._spool_user is not None:
            self._spool_user.close()

    def may_checkpoint(self) -> bool:
        return self.monitor is None or self.monitor.may_checkpoint()

    def flush_scans(self) -> None:
        """Launches the queued scans. Call it before anything overwrites their tensors unseen."""
        if self.monitor is not None:
            self.monitor.flush_scans()

    def note_gap(self, what: str) -> None:
        """Warns once, and logs that something went unwatched, so that the verdict shows it."""
        what = what.encode(errors="replace").decode()
        if self.monitor is not None:
            self.monitor.note_unwatched(what)
        elif what not in self._early_gaps and len(self._early_gaps) < _MAX_EARLY_GAPS:
            self._early_gaps.append(what)
            print(f"sdcwatch: warning: {what}", file=sys.stderr)

    def group_of(self, ranks: Ranks) -> _C.Group:
        """The monitor's group of these ranks, among which the judge compares records."""
        assert self.monitor is not None
        if ranks.members is None or len(ranks.members) == self.monitor.world_size:
            return self.monitor.world()
        members = ranks.members or (self.monitor.rank,)
        if members not in self._groups:
            name = f"{len(members)} ranks from {members[0]} to {members[-1]}"
            self._groups[members] = self.monitor.group(name, members)
        return self._groups[members]


class ErrorsAsGaps:
    """The context for the body of a hook. It swallows any `Exception` and logs a gap for it.

    It also charges the body's time to `part` of sdcwatch's overhead. It may be nested and reused.
    """

    def __init__(self, recorder: RankRecorder, part: _C.CostPart) -> None:
        self._recorder = recorder
        self._part = part

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        _C.start_timing(self._recorder.monitor, self._part)

    @dynamo_skip_recursive
    def __exit__(self, cls: Any, error: BaseException | None, _traceback: Any) -> bool:
        _C.stop_timing()
        if isinstance(error, Exception):
            self._recorder.has_failed_hook = True
            self._recorder.note_gap(f"a hook has failed ({cls.__name__}: {error})")
        return isinstance(error, Exception)


def _launch_token() -> int:
    """A random number that the first rank to ask leaves in the job's store. No rank awaits it."""
    with contextlib.suppress(Exception):
        if dist.get_backend() != "fake":
            store = dist.distributed_c10d._get_default_store()
            return int(store.compare_set("sdcwatch/launch", "", os.urandom(8).hex()), 16)
    return 0


def _software() -> str:
    names = ("torch", "transformer_engine", "megatron.core", "deepspeed")
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in names}
    versions["cuda"] = torch.version.cuda
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _gpu_of(weights: Iterable[torch.Tensor]) -> int:
    """The GPU that the job computes on, or -1. With offloading, no weight is on it."""
    if (on_gpu := next((weight for weight in weights if weight.is_cuda), None)) is not None:
        return on_gpu.get_device()
    in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0
    return torch.cuda.current_device() if in_use else -1
