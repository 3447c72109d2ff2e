"""Notices hooks that do not fire, so that missing evidence is not taken for health."""

from .. import _C
from .recorder import RankRecorder

_PATIENCE_STEPS = 3
_GAPS = {
    "gradients": "gradients are not recorded: their hooks never fire, as under compiled autograd",
    "activations": "activations are not recorded: their hooks never fire, since torch.compile has "
    "swallowed them or no module matches; compile the module and not a function around it, or set "
    "activations=False",
}


class HookLivenessCheck:
    """Reads the monitor's count of each kind of hook after every step, and logs a gap for a count
    that has stood still for `_PATIENCE_STEPS`."""

    def __init__(self, recorder: RankRecorder, with_activations: bool) -> None:
        self._recorder = recorder
        self._counts = {kind: 0 for kind in _GAPS if with_activations or kind == "gradients"}
        self._quiet_steps = dict.fromkeys(self._counts, 0)
        self._gradients_per_step = 0

    def end_step(self, monitor: _C.TorchMonitor, replayed_graph: bool) -> None:
        """A replayed CUDA graph repeats the scans that were captured in it, but calls no hook."""
        in_this_step = monitor.gradients - self._counts["gradients"]
        self._gradients_per_step = max(self._gradients_per_step, in_this_step)
        for kind, before in self._counts.items():
            count = self._counts[kind] = getattr(monitor, kind)
            has_fired = count != before or (replayed_graph and count != 0)
            self._quiet_steps[kind] = 0 if has_fired else self._quiet_steps[kind] + 1
            if self._quiet_steps[kind] == _PATIENCE_STEPS:
                self._report(kind)

    def close(self, monitor: _C.TorchMonitor) -> None:
        """Covers a job too short for `end_step` to tell, and one whose steps stopped being seen."""
        for kind, count in self._counts.items():
            if count == 0 and self._quiet_steps[kind] > 1:
                self._report(kind)
        unstepped = monitor.gradients - self._counts["gradients"]
        if 0 < _PATIENCE_STEPS * self._gradients_per_step <= unstepped:
            self._recorder.note_gap(
                "training went on, but no optimizer of the model stepped any more"
            )

    def _report(self, kind: str) -> None:
        # After a failure, which has its own gap, the hooks may never have been attached.
        has_failed = self._recorder.has_failed_hook
        self._recorder.note_gap(f"{kind} are not recorded" if has_failed else _GAPS[kind])
