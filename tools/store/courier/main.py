"""Carries out one order of the `sdcwatch` program, given as JSON in an argument or the input."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NoReturn

try:
    from . import files, logs, service
    from .bucket import FAILURES, Bucket, is_refusal
    from .spool import BadObject, Spool
except ModuleNotFoundError:
    sys.exit(f"evidence in an object store needs boto3: {sys.executable} -m pip install boto3")

_FORMAT = b"1\n"
_TRY_AGAIN = 75
_IDLE_SECONDS = 600
_IDLE_INTERVAL = 60


def main() -> NoReturn:
    order = json.loads(sys.argv[2] if sys.argv[2:] else sys.stdin.read())
    os.umask(0o077)
    try:
        _carry_out(order)
    except (*FAILURES, BadObject) as error:
        print(_explain(order, error), file=sys.stderr)
        sys.exit(2 if is_refusal(error) or isinstance(error, BadObject) else _TRY_AGAIN)
    sys.exit(0)


def _explain(order: Any, error: BaseException) -> str:
    text = service.describe(error)
    return text if isinstance(error, BadObject) else f"{order.get('url', 'the store')}: {text}"


def _carry_out(order: Any) -> None:
    verb = order["verb"]
    if verb == "match":
        bucket, _, pattern = order["url"].removeprefix("s3://").partition("/")
        found = Bucket(f"s3://{bucket}").matching(pattern)
        return print(json.dumps([f"s3://{bucket}/{folder}" for folder in found]))
    if verb == "sync_all":
        spools = [Spool(each["url"], each["spool"]) for each in order["spools"]]
        with ThreadPoolExecutor(4) as threads:
            return print(json.dumps([why for why in threads.map(_sync_unless_idle, spools) if why]))
    spool = Spool(order["url"], order["spool"])
    if verb == "check" and not _has_format(spool):
        spool.bucket.put("format", _FORMAT)
    elif verb == "sync":
        _sync(spool, order["prefixes"], order["tensors"])
    elif verb == "serve":
        service.serve(spool, order["lock"])
    elif verb == "follow":
        service.follow(spool, order["prefixes"])
    elif verb == "put":
        files.put_tree(spool, order["name"])
    elif verb == "get":
        files.download(spool, order["name"], with_tensors=True)
    elif verb == "delete":
        files.delete_tree(spool, order["name"])


def _sync(spool: Spool, prefixes: list[str], tensors: bool) -> None:
    try:
        service.upload(spool)
        files.upload_captures(spool)
    except FAILURES as error:
        if not (prefixes and is_refusal(error)):  # A reader need not have the right to write.
            raise
    if prefixes:
        _has_format(spool)
        service.download(spool, prefixes, tensors)
    spool.note_outage(None)


def _has_format(spool: Spool) -> bool:
    stored = spool.bucket.get("format", 64)
    if stored is not None and stored.data != _FORMAT:
        raise BadObject(f"{spool.url} has format {stored.data!r}; use a newer release of sdcwatch")
    return stored is not None


def _sync_unless_idle(spool: Spool) -> str | None:
    """Returns why it has failed."""
    own, now = spool.table("own"), time.time()
    is_idle = now - logs.last_change(spool) > _IDLE_SECONDS
    try:
        if not is_idle or now - own.get("synced", 0) > _IDLE_INTERVAL:
            service.download(spool, [""], spare=True)
            own["synced"] = now
        service.upload(spool)
    except (*FAILURES, BadObject) as error:
        return _explain({"url": spool.url}, error)
    return None
