"""How this rank was started, so that a replay can build the model in the same way."""

import multiprocessing
import os
import sys
from typing import Any

from _sdcwatch_imports import STARTED_IN

_OPTIONS_WITH_A_VALUE = ("-W", "-X", "--check-hash-based-pycs")
_SERVERS = (
    "default_worker.py",
    "ipykernel_launcher",
)  # Ray's and Jupyter's: they are sent the code.


def describe() -> dict[str, Any] | None:
    """The folder, and Python's arguments from the script on. None if those would not do."""
    words = sys.orig_argv[1:]
    while words and words[0].startswith("-") and not words[0].startswith(("-m", "-c")):
        words = words[2 if words[0] in _OPTIONS_WITH_A_VALUE else 1 :]
    if words and words[0].startswith("-m") and words[0] != "-m":
        words = ["-m", words[0][2:], *words[1:]]
    if not words or words[0].startswith("-c") or any(word.endswith(_SERVERS) for word in words[:2]):
        return None
    if STARTED_IN is None or multiprocessing.parent_process() is not None:
        return None
    folder, *words = (word.encode(errors="replace").decode() for word in (STARTED_IN, *words))
    ranks_on_node = os.environ.get("LOCAL_WORLD_SIZE", "")
    return {"folder": folder, "arguments": words, "ranks_on_node": ranks_on_node[:8]}
