"""Watching that the environment has asked for. `_sdcwatch_boot` calls it."""

from torch.optim import Optimizer

from ._session import Session
from ._settings import Settings

_started = False


def optimizer_made(optimizer: Optimizer) -> None:
    """Every rank makes its first optimizer at the same point, so collectives count from there."""
    global _started
    if Session.current is None and not _started:
        Session([], [], Settings.read({}))
    _started = True  # A watcher that the script has closed stays closed.
    if Session.current is not None and Session.current.is_automatic:
        Session.current.follow(optimizer)
