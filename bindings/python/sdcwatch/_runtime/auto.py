"""Starts watching under SDCWATCH_AUTO, with no call of `watch`. `_sdcwatch_boot` calls it."""

import os

from torch.optim import Optimizer

from .session import Session
from .settings import Settings

_started_in: int | None = None  # The id of the process that has had its session.


def optimizer_made(optimizer: Optimizer) -> None:
    """Starts a session at the process's first optimizer, and tells the session of each one.

    Every rank makes its first optimizer at the same point, so all count collectives from there.
    """
    global _started_in
    if Session.current is None and _started_in != os.getpid():
        Session([], [], Settings.read({}, is_automatic=True))
    _started_in = os.getpid()  # A watcher that the script has closed stays closed.
    if Session.current is not None and Session.current.is_automatic:
        Session.current.steps.known.add(optimizer)
        Session.current.models.recheck_frozen()
