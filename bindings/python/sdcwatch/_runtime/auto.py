"""Watching that the environment has asked for. `_sdcwatch_boot` calls it."""

import os

from torch.optim import Optimizer

from .session import Session
from .settings import Settings

_started_in: int | None = None


def optimizer_made(optimizer: Optimizer) -> None:
    """Every rank makes its first optimizer at the same point, so collectives count from there."""
    global _started_in
    if Session.current is None and _started_in != os.getpid():
        Session([], [], Settings.read({}))
    _started_in = os.getpid()  # A watcher that the script has closed stays closed.
    if Session.current is not None and Session.current.is_automatic:
        Session.current.steps.known.add(optimizer)
        Session.current.models.invalidate()
