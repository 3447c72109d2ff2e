"""Ends a job that has been told to stop."""

import io
import sys
from collections.abc import Callable
from typing import Any

from .._torch.patching import Patches

_STATUS = 75  # EX_TEMPFAIL: worth another try, on other hardware.
# Scripts import the savers by name, but those look these up at each call, before they open a file.
_SAVERS = [
    ("torch.serialization", "_open_zipfile_writer"),
    ("safetensors.torch", "serialize_file"),
    ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict"),
]


class Stopped(SystemExit):
    """Raised under `on_fault="stop"`, or at an operator's request. The exit status is 75."""


def announced(when: str) -> Stopped:
    print(f"sdcwatch: the job stops {when}; sdcwatch analyze says why\n", end="", file=sys.stderr)
    return Stopped(_STATUS)


class SaveGuard:
    """The ranks stop some steps after a proof, and a checkpoint may be due in between.

    It outlasts a condemned job's watcher, since scripts save on their way out.
    """

    def __init__(self, may_checkpoint: Callable[[], bool]) -> None:
        self._may_checkpoint = may_checkpoint
        self._patches = Patches()

    def hook(self) -> None:
        for module, name in _SAVERS:
            self._patches.wrap(sys.modules.get(module), name, self._save)

    def unhook(self) -> None:
        self._patches.undo()

    def _save(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        to_memory = any(isinstance(arg, io.BytesIO) for arg in args)  # As in pickling a tensor.
        if not to_memory and not self._may_checkpoint():
            raise announced("before it overwrites a checkpoint")
        return original(*args, **kwargs)
