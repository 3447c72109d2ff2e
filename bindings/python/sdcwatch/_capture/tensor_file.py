"""Sealed safetensors files, which hold captures and traces.

The safetensors package is not used: a training image may lack it, and a write must let go of the
GIL, since the disk may stall.
"""

import ctypes
import json
import math
import os
import stat
import struct
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C

VERSION = "1"
OPERANDS = "sdcwatch-operands"
_MAX_HEADER_BYTES = 100_000_000
_CHUNK_BYTES = 64 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class CaptureError(Exception):
    """What is asked for cannot be done, for a reason that the user can read."""


def bytes_of(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor on the CPU, which must outlive the view."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def digest_text(tensor: Tensor) -> str:
    return f"{_C.digest(tensor):016x}"


def _digest_of_bytes(tensor: Tensor) -> str:
    return digest_text(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))


def write(
    path: Path,
    kind: str,
    manifest: Any,
    tensors: Mapping[str, Tensor],
    progress: Callable[[], None] = lambda: None,
) -> None:
    """Readers see all of it or none. Types that the format lacks are stored as bytes."""
    table, offset = {}, 0
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].element_size()))  # Aligns.
    for key, tensor in ordered.items():
        code = _CODES.get(tensor.dtype)
        shape = list(tensor.shape) if code else [tensor.nbytes]
        end = offset + tensor.nbytes
        table[key] = {"dtype": code or "U8", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    metadata = {"checksum": "0" * 16, "format": kind, "version": VERSION}
    metadata["digests"] = _compact({key: _digest_of_bytes(t) for key, t in ordered.items()})
    metadata["manifest"] = _compact(manifest)
    header = _compact({"__metadata__": metadata} | table)
    header += " " * (-len(header) % 8)
    if len(header) > _MAX_HEADER_BYTES:
        raise CaptureError(f"{path} would have a header of over {_MAX_HEADER_BYTES} bytes")

    unfinished = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(struct.pack("<Q", len(header)) + _C.sealed(header))
            for tensor in ordered.values():
                for first in range(0, tensor.nbytes, _CHUNK_BYTES):
                    file.write(bytes_of(tensor)[first : first + _CHUNK_BYTES])
                    progress()
            file.flush()
            os.fsync(file.fileno())
        os.replace(unfinished, path)
    finally:
        unfinished.unlink(missing_ok=True)


def _compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


class TensorFile:
    """Opening checks the header and the length, and `read` checks that tensor."""

    def __init__(self, path: Path, *kinds: str) -> None:
        self.path = path
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise CaptureError(f"{path} is not a file")
        with path.open("rb") as file:
            start = file.read(9)
            if len(start) < 9 or start[8:] != b"{":
                raise CaptureError(f"{path} is not a safetensors file")
            (size,) = struct.unpack("<Q", start[:8])
            if size > min(_MAX_HEADER_BYTES, status.st_size - 8):
                raise CaptureError(f"{path} is cut short, inside its header")
            header = b"{" + file.read(max(size, 1) - 1)
        self._data = 8 + size
        try:
            self._table = json.loads(header)
            self.metadata: dict[str, str] = self._table.pop("__metadata__", {})
            self._check(header, kinds, status.st_size)
            self._digests = json.loads(self.metadata.get("digests", "null"))
            self.manifest = json.loads(self.metadata.get("manifest", "null"))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise CaptureError(
                f"{path} has been altered or damaged: its header is invalid"
            ) from None

    def _check(self, header: bytes, kinds: tuple[str, ...], file_bytes: int) -> None:
        self.kind = self.metadata.get("format")
        is_unsealed = self.kind == OPERANDS and not {"checksum", "digests"} & set(self.metadata)
        if self.kind not in kinds:
            raise CaptureError(f"{self.path} is no {kinds[0]} file: its format is {self.kind!r}")
        if self.metadata["version"] != VERSION:
            raise CaptureError(
                f"{self.path} has format {self.metadata['version']!r}, but this sdcwatch reads "
                f"formats up to {VERSION}; use a newer release"
            )
        if not is_unsealed and not _C.is_sealed(header):
            raise CaptureError(f"{self.path} has been altered or damaged: its checksum is wrong")
        for entry in self._table.values():
            begin, end = entry["data_offsets"]
            wanted = math.prod(entry["shape"]) * _DTYPES[entry["dtype"]].itemsize
            if begin < 0 or end - begin != wanted or min(entry["shape"], default=0) < 0:
                raise ValueError
        whole = self._data + max((e["data_offsets"][1] for e in self._table.values()), default=0)
        if file_bytes != whole:
            what = "is cut short" if file_bytes < whole else "has been added to"
            raise CaptureError(f"{self.path} {what}: it has {file_bytes} bytes, not {whole}")

    def read(self, key: str) -> Tensor:
        entry = self._table[key]
        tensor = torch.empty(entry["shape"], dtype=_DTYPES[entry["dtype"]], device="cpu")
        if tensor.nbytes != 0:
            with self.path.open("rb") as file:
                file.seek(self._data + entry["data_offsets"][0])
                file.readinto(bytes_of(tensor))
        if self._digests is not None and _digest_of_bytes(tensor) != self._digests.get(key):
            raise CaptureError(
                f"{self.path} has been altered or damaged: tensor {key!r} has a wrong digest"
            )
        return tensor

    def check_all(self) -> None:
        for key in self._table:
            self.read(key)
