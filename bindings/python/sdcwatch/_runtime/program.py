"""Runs the `sdcwatch` program that comes with the package."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from .._C import Error

PROGRAM = Path(__file__).parents[1] / "bin/sdcwatch"
_END_SECONDS = 2.0


def start(*arguments: str | bytes, **options: Any) -> "subprocess.Popen[bytes]":
    """If the program needs a Python, as for an object store, it takes this one."""
    environment = os.environ | {"_SDCWATCH_PYTHON": sys.executable}
    command = [PROGRAM, *arguments]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, **options)


def end(child: "subprocess.Popen[bytes]") -> None:
    """Gives a child a moment to finish, and then kills it."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_END_SECONDS)
    child.kill()
    child.wait()


def run(*arguments: str | bytes, seconds: float | None = None) -> bytes:
    """Returns what it prints, and raises `Error` with its message if it fails or takes too long."""
    with start(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            output, errors = child.communicate(timeout=seconds)
        except subprocess.TimeoutExpired:
            child.kill()
            raise Error(f"it has taken over {seconds} s") from None
    if child.returncode != 0:
        raise Error(errors.decode(errors="replace").strip().removeprefix("sdcwatch: "))
    return output
