"""Carries the files that only grow: the segments of logs, and journals.

One *batch* holds the new bytes of all of a spool's ranks. Each spool is a *writer*, and numbers its
batches, so a reader needs no clock to find those that are new. A batch says where each piece
belongs, so one that arrives twice does no harm.
"""

import contextlib
import io
import json
import os
import time
import zipfile
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .bucket import THREADS
from .spool import BadObject, Spool

SEGMENT, JOURNAL = ".sdcw", ".sdcj"
_BATCH_BYTES = 32 << 20
_MOST_BYTES_READ = 4 * _BATCH_BYTES
_LONGEST_PAUSE = 60.0


def upload(spool: Spool) -> None:
    with spool.turn("upload"):
        # A name is entered there before its file is made, so the order of these two matters.
        names = [name for name in spool.names() if name.endswith((SEGMENT, JOURNAL))]
        mirrored = spool.table("mirrored").all()
        own = sorted(name for name in names if name not in mirrored)
        segments = [name for name in own if name.endswith(SEGMENT)]
        # Journals have batches of their own, since they outlast the size cap.
        while _send(spool, [name for name in own if name.endswith(JOURNAL)], []):
            pass
        while _send(spool, segments, segments):
            pass
        _drop_capped(spool, segments)


def download(spool: Spool, spares_idle: bool = False) -> int:
    """Returns the number of writers. With `spares_idle`, a silent writer is asked less often."""
    with spool.turn("download"):
        _forget_lost(spool)
        cursors, now = spool.table("cursors").all(), time.time()
        writers = list(spool.bucket.folders("logs/"))

        def is_due(writer: str) -> bool:
            _, changed, asked = cursors.get(writer, ("", 0, 0))
            return not spares_idle or abs(now - asked) >= min(_LONGEST_PAUSE, (now - changed) / 8)

        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(lambda writer: _receive(spool, writer), filter(is_due, writers)))
        return len(writers)


def last_change(spool: Spool) -> float:
    return float(max((c[1] for c in spool.table("cursors").all().values()), default=time.time()))


def _send(spool: Spool, names: list[str], present: list[str]) -> bool:
    """Uploads one batch, and returns whether it was full."""
    sent, batch = spool.table("sent"), io.BytesIO()
    pieces: list[dict[str, Any]] = []
    ends: dict[str, int] = {}
    room = _BATCH_BYTES
    with zipfile.ZipFile(batch, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name in names:
            offset, data = sent.get(name, 0), b""
            with contextlib.suppress(FileNotFoundError), open(spool.folder / name, "rb") as file:
                file.seek(offset)
                data = file.read(room)
            if data:
                archive.writestr(str(len(pieces)), data)
                pieces.append({"name": name, "offset": offset})
                ends[name] = offset + len(data)
                room -= len(data)
        archive.writestr("index", json.dumps({"pieces": pieces, "present": present}))
    if not pieces:
        return False
    own = spool.table("own")
    writer, number = own.get("writer") or (os.urandom(8).hex(), 0)
    own["writer"] = writer, number + 1  # First, since a request that fails may yet have arrived.
    key = f"logs/{writer}/{number:012}.zip"
    if present:
        spool.table("batches")[key] = list(ends)
    spool.bucket.put(key, batch.getvalue())
    for name, end in ends.items():
        sent[name] = end
    spool.table("cursors")[writer] = key, time.time(), 0
    return room == 0


def _capped(names: Iterable[str], present: list[str]) -> list[str]:
    """Those that the size cap has removed. It never removes a log's last segment."""
    first = {name.rpartition("-")[0]: name for name in sorted(present, reverse=True)}
    return [name for name in names if name < first.get(name.rpartition("-")[0], "")]


def _drop_capped(spool: Spool, present: list[str]) -> None:
    """Deletes the batches that hold only such segments, so that the cap holds in the store too."""
    sent, batches = spool.table("sent"), spool.table("batches")
    if not (gone := _capped(sent.all(), present)):
        return
    for key, names in batches.all().items():
        if _capped(names, present) == names:
            spool.bucket.delete(key)
            del batches[key]
    for name in gone:
        del sent[name]


def _forget_lost(spool: Spool) -> None:
    """Has everything downloaded again if a file is gone, as old ones in /tmp may be."""
    mirrored = spool.table("mirrored")
    known = {*mirrored.all(), *spool.table("sent").all()}
    present = set(spool.names())
    lost = known - present - set(_capped(known, [n for n in present if n.endswith(SEGMENT)]))
    for name in lost:
        del mirrored[name]
        del spool.table("sent")[name]
    for writer in spool.table("cursors").all() if lost else ():
        del spool.table("cursors")[writer]


def _receive(spool: Spool, writer: str) -> None:
    cursors, asked = spool.table("cursors"), time.time()
    last, changed, _ = cursors.get(writer, ("", 0, 0))
    for batch in spool.bucket.objects(f"logs/{writer}/", last):
        try:
            if batch.size > _MOST_BYTES_READ:
                raise ValueError(f"it has over {_MOST_BYTES_READ} bytes")
            if (body := spool.bucket.get(batch.name)) is not None:
                _apply(spool, writer, body.data, batch.modified)
        except (zipfile.BadZipFile, zlib.error, KeyError, TypeError, ValueError) as error:
            raise BadObject(f"{spool.url}/{batch.name} is damaged: {error}") from None
        last, changed = batch.name, asked
        cursors[writer] = last, changed, asked
    cursors[writer] = last, changed, asked


def _apply(spool: Spool, writer: str, data: bytes, modified: float) -> None:
    mirrored, sent = spool.table("mirrored"), spool.table("sent")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(each.file_size for each in archive.infolist()) > _MOST_BYTES_READ:
            raise ValueError(f"it unpacks to over {_MOST_BYTES_READ} bytes")
        index = json.loads(archive.read("index"))
        for number, piece in enumerate(index["pieces"]):
            name, offset = str(piece["name"]), int(piece["offset"])
            path = spool.path(name)
            size = path.stat().st_size if path.exists() else 0
            # Without its start, a segment is one that the cap has removed.
            if sent.get(name) is not None or size < offset or not name.endswith((SEGMENT, JOURNAL)):
                continue
            if size == 0:
                mirrored[name] = writer
                path.parent.mkdir(parents=True, exist_ok=True)
            with open(path, "ab") as file:
                file.write(archive.read(str(number))[size - offset :])
            os.utime(path, (modified, modified))
    theirs = spool.table("segments")
    segments = {*theirs.get(writer, ()), *(piece["name"] for piece in index["pieces"])}
    for name in _capped(segments, index["present"]):
        segments.remove(name)
        if mirrored.get(name) == writer:
            spool.path(name).unlink(missing_ok=True)
            del mirrored[name]
    theirs[writer] = sorted(segments)
