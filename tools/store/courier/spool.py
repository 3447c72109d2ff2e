"""A spool's folder, and what the couriers on its host remember about it."""

import contextlib
import dataclasses
import fcntl
import json
import os
import shutil
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .bucket import Bucket

_KEPT_WHEN_CLEARED = (".users", ".courier")  # Other processes may be waiting for their locks.


class BadObject(Exception):
    """Something in the store that sdcwatch has not written, or cannot read."""


class Spool:
    """Any number of threads and processes may share one, each under `turn`."""

    def __init__(self, url: str, folder: str) -> None:
        self.url = url
        self.folder = Path(folder)
        self.bucket = Bucket(url)
        self._local = threading.local()

    def table(self, name: str) -> "Table":
        if not hasattr(self._local, "database"):
            with self.turn("state"):
                database = sqlite3.connect(
                    self.folder / ".state", timeout=600, isolation_level=None
                )
                database.executescript(
                    "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                    "CREATE TABLE IF NOT EXISTS state (part, key, value, PRIMARY KEY (part, key))"
                )
            self._local.database = database
        return Table(self._local.database, name)

    @contextlib.contextmanager
    def turn(self, work: str) -> Iterator[None]:
        """Lets one courier at a time do that work."""
        with open(self.folder / f".turn-{work}", "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def path(self, name: str) -> Path:
        """The place of a file that the store names. It cannot lie outside the spool."""
        parts = name.split("/")
        is_ours = parts[0].startswith(".") and not parts[0].startswith((".run-", ".replay-"))
        if is_ours or "\0" in name or not {"", ".", ".."}.isdisjoint(parts):
            raise BadObject(f"{self.url} has a file with the name {name!r}")
        return self.folder / name

    def names(self, under: str = "") -> Iterator[str]:
        """The files, without those that are hidden inside `under`."""
        for folder, inner, files in os.walk(self.folder / under):
            inner[:] = [name for name in inner if not name.startswith(".")]
            above = Path(folder).relative_to(self.folder)
            yield from (str(above / name) for name in files if not name.startswith("."))

    def note_outage(self, why: str | None) -> None:
        """The ranks read the note, and warn."""
        with contextlib.suppress(OSError):
            if why is None:
                (self.folder / ".outage").unlink(missing_ok=True)
            else:
                (self.folder / ".outage").write_text(f"{why[:500]}\n")

    def clear(self) -> None:
        for path in self.folder.iterdir():
            if path.name not in _KEPT_WHEN_CLEARED:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@dataclasses.dataclass
class Table:
    """A lasting dictionary of JSON values."""

    database: sqlite3.Connection
    name: str

    def all(self) -> dict[str, Any]:
        rows = self.database.execute("SELECT key, value FROM state WHERE part = ?", [self.name])
        return {key: json.loads(value) for key, value in rows}

    def get(self, key: str, default: Any = None) -> Any:
        query = "SELECT value FROM state WHERE part = ? AND key = ?"
        row = self.database.execute(query, [self.name, key]).fetchone()
        return json.loads(row[0]) if row else default

    def __setitem__(self, key: str, value: Any) -> None:
        row = [self.name, key, json.dumps(value)]
        self.database.execute("INSERT OR REPLACE INTO state VALUES (?, ?, ?)", row)

    def __delitem__(self, key: str) -> None:
        self.database.execute("DELETE FROM state WHERE part = ? AND key = ?", [self.name, key])
