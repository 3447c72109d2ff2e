"""The judge that rank 0 starts in a long job, unless `sdcwatch run` provides one.

The logs' size cap removes their oldest steps, and a step that nobody has judged is never cleared.
This judge only stores its results beside the logs.
"""

import os
import subprocess

from .. import _C
from . import program


class OwnJudge:
    def __init__(self, config: _C.Config) -> None:
        self._folder = config.evidence
        self._has_tried = False
        self.process: subprocess.Popen[bytes] | None = None

    def start_if_needed(self, monitor: _C.TorchMonitor) -> None:
        if monitor.needs_judge and not self._has_tried:
            self._has_tried = True
            self.process = program.start(
                *("analyze", "--follow", "--threads=1", f"--parent={os.getpid()}"),
                *(b"--job=" + monitor.job_key, "--", self._folder),
                stdout=subprocess.DEVNULL,
            )

    def close(self) -> None:
        if self.process is not None:
            self.process.terminate()
            program.end(self.process)
