"""Confines a job's script, so that running it again touches none of the job's files or loggers."""

import os
import socket
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._capture.tensor_file import CaptureError
from . import landlock
from .shadow_files import ShadowFiles

# These make loggers and hubs do without the network, where they would otherwise fail or wait.
_OFFLINE = {
    "WANDB_MODE": "disabled",
    "COMET_MODE": "DISABLED",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_OFFLINE": "1",
}
_CACHES = ("TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH")


def confine(scratch: Path, results: Path, has_peers: bool) -> None:
    """For good. Only `scratch` and `results` stay writable. `has_peers` keeps TCP open for gloo."""
    scratch.mkdir()
    os.environ |= _OFFLINE | dict.fromkeys(_CACHES, str(scratch))
    os.environ["MLFLOW_TRACKING_URI"] = (scratch / "mlruns").as_uri()
    tempfile.tempdir = None
    # CUDA writes to its devices, and names its threads in /proc.
    writable = [scratch.parent, results, Path("/dev"), Path("/proc")]
    try:
        landlock.restrict(writable, may_connect=has_peers)
    except OSError as error:
        raise CaptureError(
            f"this kernel cannot keep the job's command from writing, since it lacks Landlock "
            f"({error.strerror}); use --factory"
        ) from None
    ShadowFiles(scratch / "shadows", writable).install()
    sys.addaudithook(_refuse_network)


def _refuse_network(event: str, arguments: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.sendto") and arguments[0].family != socket.AF_UNIX:
        raise ConnectionRefusedError(111, "a replay has no network")
