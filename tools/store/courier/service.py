"""The courier's two loops: a node's, for its ranks, and a reader's, for a judge."""

import fcntl
import functools
import os
import sqlite3
import sys
import threading
import time
from collections.abc import Callable

from . import files, logs, relay
from .bucket import FAILURES
from .spool import BadObject, Spool

_TICK_SECONDS = 0.1
_LONGEST_LINGER_SECONDS = 86400
_WRITERS_PER_SECOND = 125  # A reader asks no more than so many, as a job's nodes upload.


def upload(spool: Spool) -> None:
    """All but the captures."""
    relay.send(spool)
    logs.upload(spool)
    files.upload_small(spool)


def download(spool: Spool, prefixes: list[str], tensors: bool = False, spare: bool = False) -> int:
    """The prefix "" stands for everything, logs included. Returns the number of their writers."""
    writers = logs.download(spool, spare) if "" in prefixes else 0
    for prefix in prefixes:
        files.download(spool, prefix, tensors)
    return writers


def serve(spool: Spool, lock: int) -> None:
    """Runs until no process uses the spool and all is uploaded, and then clears the spool."""
    threading.Thread(target=_upload_captures, args=(spool,), daemon=True).start()
    due, used_at = 0.0, time.monotonic()
    with open(spool.folder / ".users", "a") as users:
        while time.monotonic() - used_at < _LONGEST_LINGER_SECONDS:
            time.sleep(_TICK_SECONDS)
            if time.monotonic() < due:
                if not (spool.folder / ".outage").exists():
                    _noting_outage(spool, lambda: relay.send(spool), clears=False)
                continue
            due = time.monotonic() + _interval(spool)
            is_unused = _try_lock(users.fileno())
            fcntl.flock(users, fcntl.LOCK_UN)
            if not is_unused:
                used_at = time.monotonic()
            if not _noting_outage(spool, functools.partial(_round, spool, is_unused)):
                due += min(60.0, (time.monotonic() - used_at) / 8)
            elif is_unused and _try_lock(users.fileno()):
                # A process may have come and gone since the round began.
                if _noting_outage(spool, lambda: _round(spool, True)):
                    with spool.turn("captures"):
                        spool.clear()
                        os.close(lock)  # Before the next user gets in, and looks for a courier.
                        os._exit(0)
                fcntl.flock(users, fcntl.LOCK_UN)


def follow(spool: Spool, prefixes: list[str]) -> None:
    """Keeps the spool up to date until it is killed."""
    writers, was_out, started = 0, False, time.monotonic()

    def once() -> None:
        nonlocal writers
        upload(spool)
        writers = download(spool, prefixes, spare=True)

    while True:
        began = time.monotonic()
        is_out = not _noting_outage(spool, once)
        # A node's ranks warn by themselves.
        if is_out != was_out and not relay.live_files(spool):
            news = "cannot be read for now" if is_out else "answers again"
            print(f"sdcwatch: {spool.url} {news}", file=sys.stderr, flush=True)
        was_out = is_out
        interval = max(_interval(spool), writers / _WRITERS_PER_SECOND)
        if "" not in prefixes and not relay.live_files(spool):
            # Thousands of nodes may be waiting for their ranks to start.
            interval = min(15.0, max(2.0, (began - started) / 8))
        time.sleep(max(_TICK_SECONDS, began + interval - time.monotonic()))


def describe(error: BaseException) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _interval(spool: Spool) -> float:
    return max((live.interval for live in relay.live_files(spool)), default=1.0)


def _round(spool: Spool, with_captures: bool) -> None:
    upload(spool)
    for live in relay.live_files(spool):
        relay.receive(spool, live)
    if with_captures:
        files.upload_captures(spool)


def _upload_captures(spool: Spool) -> None:
    while True:
        time.sleep(1)
        if (spool.folder / "captures").exists():
            _noting_outage(spool, lambda: files.upload_captures(spool), clears=False)


def _noting_outage(spool: Spool, work: Callable[[], None], clears: bool = True) -> bool:
    try:
        work()
    except (*FAILURES, BadObject, sqlite3.Error) as error:
        spool.note_outage(describe(error))
        return False
    if clears:
        spool.note_outage(None)
    return True


def _try_lock(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
