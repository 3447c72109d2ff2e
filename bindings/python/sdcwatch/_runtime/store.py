"""A process's use of a spool, from which a courier uploads its evidence. See Note [Spools]."""

import fcntl
import os
import sys

from .._C import Error
from . import program

_START_SECONDS = 10
_FLUSH_SECONDS = 20


def lease(spool: bytes) -> int:
    """Keeps the courier from clearing the spool, until the descriptor that it returns is closed."""
    file = os.open(os.path.join(spool, b".users"), os.O_RDWR | os.O_CREAT, 0o600)
    fcntl.flock(file, fcntl.LOCK_SH)
    return file


class SpoolUser:
    """Has a courier run on this node while a rank writes."""

    def __init__(self, url: bytes, spool: bytes) -> None:
        self._url = url
        for folder in (os.path.dirname(spool), spool):
            os.makedirs(folder, 0o700, exist_ok=True)
        self._lease = lease(spool)
        program.run("_store", "start", url, seconds=_START_SECONDS)

    def close(self) -> None:
        """Uploads what is left, since the scheduler may end the courier along with the job."""
        try:
            program.run("_store", "flush", self._url, seconds=_FLUSH_SECONDS)
        except Error as error:
            note = f"evidence is not uploaded yet, and this node keeps trying: {error}"
            print(f"sdcwatch: warning: {note}\n", end="", file=sys.stderr)
        os.close(self._lease)
