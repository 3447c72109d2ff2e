"""Carries the files that are written whole, such as captures and decisions, each as one object."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from .bucket import Listed
from .logs import JOURNAL, SEGMENT
from .spool import Spool

_PREFIX = "files/"
_MOST_HEADER_BYTES = 100_000_000


def upload_small(spool: Spool) -> None:
    with spool.turn("files"):
        names = [n for n in _names(spool) if not _is_capture(n)]
        _upload(spool, names)
        known = spool.table("files")
        for name in known.all().keys() - set(names):
            if _was_removed_on_purpose(spool, name):
                spool.bucket.delete(_PREFIX + name)
                del known[name]


def upload_captures(spool: Spool) -> None:
    """It may take minutes, so nothing else waits for its turn."""
    with spool.turn("captures"):
        _upload(spool, spool.names("captures"))


def download(spool: Spool, prefix: str, with_tensors: bool = False) -> None:
    """Without `with_tensors`, a capture gets its header alone, and a hole in place of the rest."""
    with spool.turn("files"):
        known = spool.table("files")
        gone = {name for name in known.all() if name.startswith(prefix)}
        for listed in spool.bucket.objects(_PREFIX + prefix):
            name = listed.name.removeprefix(_PREFIX)
            gone.discard(name)
            if name.endswith("/") or (name.startswith(".replay-") and not prefix):
                continue
            path = spool.path(name)
            stamp, etag, is_whole = known.get(name, (None, "", True))
            if _stamp(path) not in (None, stamp):
                continue  # This host has a newer one, which it is about to upload.
            wants_whole = with_tensors or not _is_capture(name)
            if not path.exists() or etag != listed.etag or (wants_whole and not is_whole):
                _fetch(spool, listed, name, wants_whole)
        for name in gone:
            # A capture may have been uploaded since the listing.
            if not _is_capture(name) and _stamp(spool.path(name)) == known.get(name)[0]:
                spool.path(name).unlink()
                del known[name]


def put_tree(spool: Spool, name: str) -> None:
    with spool.turn("files"):
        _upload(spool, [name] if spool.path(name).is_file() else spool.names(name))


def delete_tree(spool: Spool, name: str) -> None:
    for listed in list(spool.bucket.objects(f"{_PREFIX}{name}/")):
        spool.bucket.delete(listed.name)
        del spool.table("files")[listed.name.removeprefix(_PREFIX)]


def _is_capture(name: str) -> bool:
    return name.startswith("captures/")


def _names(spool: Spool) -> Iterator[str]:
    yield from (name for name in spool.names() if not name.endswith((SEGMENT, JOURNAL)))
    for markers in spool.folder.glob(".run-*"):
        if not (markers / ".local").exists():  # Otherwise their `sdcwatch run` is on this host.
            yield from spool.names(markers.name)


def _was_removed_on_purpose(spool: Spool, name: str) -> bool:
    """Anything else that is missing here may have been cleaned up, and so stays in the store."""
    path = spool.folder / name
    if path.exists():
        return False
    has_successor = name.endswith(".sdcv") and any(
        path.parent.glob(f"{path.name.rpartition('-')[0]}-*.sdcv")
    )
    return has_successor or name.startswith(".run-")


def _stamp(path: Path) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return [status.st_ino, status.st_size, status.st_mtime_ns]
    return None


def _upload(spool: Spool, names: Iterable[str]) -> None:
    known = spool.table("files")
    for name in names:
        path = spool.folder / name
        if (stamp := _stamp(path)) is None or stamp == known.get(name, [None])[0]:
            continue
        with contextlib.suppress(FileNotFoundError):
            if _is_capture(name) or name.startswith(".replay-"):
                etag = spool.bucket.upload(_PREFIX + name, path)
            else:
                etag = spool.bucket.put(_PREFIX + name, path.read_bytes())
            known[name] = stamp, etag, True


def _fetch(spool: Spool, listed: Listed, name: str, wants_whole: bool) -> None:
    path = spool.path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.part")
    if not wants_whole:
        start = spool.bucket.get(listed.name, 8)
        length = min(int.from_bytes(start.data, "little"), _MOST_HEADER_BYTES) if start else 0
        if (header := spool.bucket.get(listed.name, 8 + length)) is None:
            return
        unfinished.write_bytes(header.data)
        os.truncate(unfinished, listed.size)
    elif listed.size > 8 << 20:
        spool.bucket.download(listed.name, unfinished)
    elif (body := spool.bucket.get(listed.name)) is not None:
        unfinished.write_bytes(body.data)
    else:
        return
    unfinished.chmod(0o600)
    os.utime(unfinished, (listed.modified, listed.modified))
    # Before the file appears, or else it would be taken for this host's own, and uploaded.
    with (
        spool.turn("captures") if _is_capture(name) and path.exists() else contextlib.nullcontext()
    ):
        spool.table("files")[name] = _stamp(unfinished), listed.etag, wants_whole
        unfinished.rename(path)
