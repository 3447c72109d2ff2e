"""Keeps a job from training on a proven card, or from weights that a proof taints.

Only a judge can tell. Under `sdcwatch run` there is one, and otherwise rank 0 starts one. Either
prints its objections, and answers in the control file.
"""

import subprocess
import time

from .. import _C
from . import program

_FOLDER_SECONDS = 1.0  # For the background thread's first look at the folder.
_ANSWER_SECONDS = 30.0


class AdmissionCheck:
    """A job that stops on a fault waits for the answer once. If it comes later, that is a stop."""

    def __init__(self, config: _C.Config) -> None:
        self._config = config
        self._may_wait = config.stops
        self.is_settled = False
        self._judge: subprocess.Popen[bytes] | None = None

    def must_stop(self, monitor: _C.TorchMonitor) -> bool:
        """Call it before each update of the weights, until `is_settled`."""
        began = time.monotonic()
        limits = {
            _C.Admission.unknown: _FOLDER_SECONDS,
            _C.Admission.pending: _ANSWER_SECONDS + monitor.notice_ms / 1000,
        }
        while True:
            state = monitor.admission
            if state == _C.Admission.pending:
                self._start_judge(monitor)
            if not self._may_wait or time.monotonic() - began >= limits.get(state, 0):
                break
            time.sleep(0.02)
        self._may_wait = False
        self.is_settled = state != _C.Admission.unknown
        return self._config.stops and state == _C.Admission.refused

    def close(self) -> None:
        """A short job's judge gets a moment to have its say."""
        if self._judge is not None:
            program.end(self._judge)

    def _start_judge(self, monitor: _C.TorchMonitor) -> None:
        if self._judge is None and monitor.rank == 0 and not monitor.has_judge:
            self._judge = program.start(
                "_admit",
                b"--out=" + self._config.evidence,
                b"--job=" + monitor.job_key,
                f"--run={monitor.identity()[-1]}",
                stdout=subprocess.DEVNULL,
            )
