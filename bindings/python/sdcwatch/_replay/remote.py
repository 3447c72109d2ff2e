"""Reads a replay's request. Where nodes share no disk, its files go through the object store."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._runtime import program, store


@contextlib.contextmanager
def request_at(place: str) -> Iterator[Any]:
    """Gives the request with this host's paths, and afterwards uploads the results."""
    if "://" not in place:
        yield json.loads(Path(place).read_bytes().decode(errors="surrogateescape"))
        return
    work_url, _, name = place.rpartition("/")
    root_url = work_url.rpartition("/")[0]
    work = Path(os.fsdecode(program.run("_store", "path", work_url)))
    store.lease(os.fsencode(work.parent))
    is_callers = work.exists()  # The launcher has led back to the same spool.
    try:
        program.run("_store", "get", work_url)
        text = (work / name).read_text()
        for url in json.loads(text).get("files", ()):
            if "://" in url:
                program.run("_store", "get", url)
        yield json.loads(text.replace(root_url, json.dumps(str(work.parent))[1:-1]))
        program.run("_store", "put", work_url)
    finally:
        if not is_callers:
            shutil.rmtree(work, ignore_errors=True)
