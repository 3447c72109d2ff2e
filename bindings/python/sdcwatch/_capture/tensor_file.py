"""Safetensors files, which hold captures and traces. The extension makes and checks their headers.

The safetensors package is not used: a training image may lack it, and a write must let go of the
GIL, since the disk may stall.
"""

import contextlib
import ctypes
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C

OPERANDS = "sdcwatch-operands"
_CHUNK_BYTES = 64 << 20


class CaptureError(Exception):
    """What is asked for cannot be done, for a reason that the user can read."""


def bytes_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def digest_text(tensor: Tensor) -> str:
    return f"{_C.digest(tensor):016x}"


@contextlib.contextmanager
def _as_capture_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CaptureError(str(error)) from None


def write(
    path: Path,
    kind: str,
    manifest: Any,
    tensors: Mapping[str, Tensor],
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Writes contiguous tensors of the CPU. Readers see all of the file or none of it."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())  # Aligns them.
    text = json.dumps(manifest, separators=(",", ":"), allow_nan=False)
    with _as_capture_errors():
        header = _C.tensor_file_header(kind, text, ordered)
    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(header)
            for _, tensor in ordered:
                for first in range(0, tensor.nbytes, _CHUNK_BYTES):
                    file.write(bytes_of(tensor)[first : first + _CHUNK_BYTES])
                    progress()
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


class TensorFile:
    """A file of one of `kinds`. Opening checks the header and the length, and `read` a tensor."""

    def __init__(self, path: Path, *kinds: str) -> None:
        self.path = path
        with _as_capture_errors():
            self._file = _C.TensorFile(os.fsencode(path), kinds)
        self._table = json.loads(self._file.table())
        self.metadata: dict[str, str] = json.loads(self._file.metadata())
        self.kind = self.metadata["format"]
        self.manifest = json.loads(self.metadata.get("manifest", "null"))

    def read(self, key: str) -> Tensor:
        entry = self._table[key]
        tensor = torch.empty(entry["shape"], dtype=_C.dtype_named(entry["dtype"]), device="cpu")
        with _as_capture_errors():
            self._file.read_into(key, tensor)
        return tensor

    def check_all(self) -> None:
        for key in self._table:
            self.read(key)
