"""Refuses to load an extension that was built for another torch, which could crash the job."""

import json
import re
import shlex
import sys
from importlib import metadata
from pathlib import Path

import torch


def _abi_version(version: str) -> str:
    """The CPU and CUDA wheels of one release have one binary interface."""
    return re.sub(r"\+(cpu|cu\d+)$", "", version)


def _source() -> str:
    """Where this package was installed from, as far as pip has noted that."""
    try:
        origin = json.loads(metadata.distribution("sdcwatch").read_text("direct_url.json") or "{}")
    except (metadata.PackageNotFoundError, ValueError):
        origin = {}
    if "vcs_info" in origin:
        return shlex.quote(f"git+{origin['url']}@{origin['vcs_info']['commit_id']}")
    return shlex.quote(origin["url"]) if "dir_info" in origin else "PATH_OR_GIT_URL_OF_SDCWATCH"


def _check() -> None:
    stamp = Path(__file__).parents[1] / "torch_version.txt"
    if not stamp.exists():
        raise ImportError(f"{stamp.parent} is sdcwatch's source; build it with pip install")
    built_for = stamp.read_text().strip()
    if _abi_version(built_for) != _abi_version(str(torch.__version__)):
        raise ImportError(
            f"sdcwatch was built for torch {built_for}, but this is torch {torch.__version__}. "
            f"Build it again: {shlex.quote(sys.executable)} -m pip install --force-reinstall "
            f"--no-deps --no-cache-dir {_source()}"
        )


_check()
