"""Has a GPU save the weights before an update that would spread a NaN to them."""

import sys
from collections.abc import Callable

from torch import Tensor

from .. import _C

_MAX_SET_UPS = 8


class GpuBackup:
    """Keeps the extension's `WeightBackup` in step with the models.

    `survey()` gives the weights to save, or None if they are sharded or too large.
    """

    def __init__(self, monitor: _C.TorchMonitor, survey: Callable[[], list[Tensor] | None]) -> None:
        self._monitor = monitor
        self._survey = survey
        self._native: _C.WeightBackup | None = None
        self._is_stale = True
        self._set_ups = 0

    def invalidate(self) -> None:
        """Has the weights listed afresh, as when the job has a new model."""
        self._is_stale = True

    def guard_update(self) -> None:
        """Queues the kernel that copies the weights if a scan of this step has found a NaN."""
        if self._is_stale or (self._native is not None and not self._native.guard_update()):
            self._set_up()

    def of_step(self, step: int) -> _C.WeightBackup | None:
        """The copy of the weights with which `step` ran, if there is one."""
        return self._native if self._native is not None and self._native.holds(step) else None

    def _set_up(self) -> None:
        """Each set-up holds address space for good, so it gives up on weights that keep moving."""
        self._native, self._is_stale = None, False
        self._set_ups += 1
        if self._set_ups > _MAX_SET_UPS or not (weights := self._survey()):
            return
        try:
            self._native = _C.WeightBackup(self._monitor, weights)
        except _C.Error as error:
            self._set_ups = _MAX_SET_UPS
            why = f"rank {self._monitor.rank} may be unable to capture a NaN's step: {error}"
            print(f"sdcwatch: warning: {why}", file=sys.stderr)
            return
        self._native.guard_update()
