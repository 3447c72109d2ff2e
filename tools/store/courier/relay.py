"""Carries the lines of control files.

Ranks agree on a stop or a capture because all read the same lines in the same order. The store
gives that order: each group of lines takes the next free number, by a conditional write.
"""

import contextlib
import time
from pathlib import Path
from typing import NamedTuple

from .spool import Spool

_MOST_LOST_RACES = 4  # For a capture's claim. So many others have used up the step's quota.
_QUIET_SECONDS = 10  # Ranks touch their pace file ten times a second.


class LiveFile(NamedTuple):
    """A control file that ranks on this host are reading."""

    name: str
    interval: float  # Between two requests of one node, in seconds. It grows with the job.
    age: float


def live_files(spool: Spool) -> list[LiveFile]:
    found, now = [], time.time()
    for path in spool.folder.glob(".control-*.pace"):
        with contextlib.suppress(OSError, ValueError):  # A rank may be writing it.
            if now - path.stat().st_mtime < _QUIET_SECONDS:
                interval_ms, started_ms = map(int, path.read_text().split())
                found.append(LiveFile(path.stem, interval_ms / 1000, now - started_ms / 1000))
    return found


def unsent(spool: Spool) -> list[Path]:
    sent = spool.table("outboxes")
    boxes = spool.folder.glob(".control-*.out")
    return [box for box in boxes if box.stat().st_size > sent.get(box.name, 0)]


def send(spool: Spool) -> None:
    if not unsent(spool):
        return
    with spool.turn("control"):
        sent, ages = spool.table("outboxes"), {live.name: live.age for live in live_files(spool)}
        for box in unsent(spool):
            whole = box.read_bytes()
            end = whole.rfind(b"\n") + 1
            lines = whole[sent.get(box.name, 0) : end].splitlines(keepends=True)
            lost = 0
            while lines:
                free = _pull(spool, box.stem, ages.get(box.stem))
                if spool.bucket.create(free, b"".join(lines)):
                    break
                if (lost := lost + 1) >= _MOST_LOST_RACES:
                    lines = [line for line in lines if not line.startswith(b"1 claim ")]
            sent[box.name] = end
            _pull(spool, box.stem, ages.get(box.stem))


def receive(spool: Spool, live: LiveFile) -> None:
    with spool.turn("control"):
        _pull(spool, live.name, live.age)


def _pull(spool: Spool, name: str, age: float | None) -> str:
    """Appends the new lines to the control file, and returns the name of the next object.

    It leaves out those that are older than the ranks here, as the ranks do in a shared file.
    """
    numbers = spool.table("inboxes")
    while True:
        number = numbers.get(name, 0)
        key = f"control/{name.removeprefix('.control-')}/{number:08}"
        if (body := spool.bucket.get(key)) is None:
            return key
        if age is None or body.age <= age + 1:
            with open(spool.folder / name, "ab") as file:
                file.write(body.data)
        numbers[name] = number + 1
