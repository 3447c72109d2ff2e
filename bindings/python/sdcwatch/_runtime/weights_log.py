"""Logs a rank's weights when it starts, saves and pauses. See Note [Lineage]."""

import os
import threading
import time
from collections.abc import Iterable
from typing import TYPE_CHECKING

import _sdcwatch_loads

from .. import _C
from .._C import Extent, Occasion, Saver, Saving
from .._model.optimizers import states_of
from .._torch.patching import Session

if TYPE_CHECKING:
    from .._model.watched_model import WatchedModel

_LEAST_QUIET_STEPS = 16


class WeightsLog:
    """Reads the weights only on the thread that trains, since on any other they may be changing."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._thread: int | None = None
        self._paused_at: int | None = None  # The step of the last barrier.
        self._saved = (-1, 0.0)  # The step of the last save, and until when its reading stands.

    def start(self, models: Iterable["WatchedModel"]) -> None:
        """Logs the files that were loaded since the last call, and the weights of `models`."""
        if (monitor := self._session.recorder.monitor) is None:
            return
        self._thread = threading.get_ident()
        for path in map(os.fsencode, _sdcwatch_loads.take()):
            stamp = _C.stamp_of(path)
            _C.record_checkpoint(
                monitor, monitor.step, Saver.file, Saving.loaded, stamp, path, b"", Extent.part
            )
        _C.record_weights(monitor, Occasion.start, [model.weights() for model in models], [], [])

    def reload(self) -> None:
        """Call it when weights may have been loaded in the middle of training."""
        if self._thread == threading.get_ident() and _sdcwatch_loads.has_any():
            with self._session.recorder.errors_as_gaps:
                self.start(self._session.models)

    def save(self) -> None:
        """A checkpoint may have hundreds of files, so this takes at most a tenth of the time."""
        monitor, began = self._session.recorder.monitor, time.monotonic()
        if monitor is not None and (monitor.step, began) > self._saved:
            self._record(Occasion.save)
            self._saved = monitor.step, began + 10 * (time.monotonic() - began)

    def barrier(self) -> None:
        """Ranks wait in a barrier while one saves. Frequent barriers have other purposes."""
        if (monitor := self._session.recorder.monitor) is None:
            return
        last, self._paused_at = self._paused_at, monitor.step
        if last is None or monitor.step - last >= max(
            _LEAST_QUIET_STEPS, 4 * monitor.replica_turns
        ):
            self.pause()

    def pause(self) -> None:
        """Vouches for a rank that may be saving, and has the evidence so far written."""
        if (monitor := self._session.recorder.monitor) is not None:
            self._record(Occasion.pause)
            _C.await_lineage(monitor)

    def _record(self, occasion: Occasion) -> None:
        session = self._session
        monitor = session.recorder.monitor
        if monitor is None or self._thread != threading.get_ident():
            return
        replicas = [model.replicas for model in session.models if model.replicas is not None]
        states = states_of(session.steps.outermost_optimizers())
        weights = [model.weights() for model in session.models]
        if any(weights):
            _C.record_weights(monitor, occasion, weights, replicas, states)
