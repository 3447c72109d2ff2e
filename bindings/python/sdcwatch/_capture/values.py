"""Stores a call's arguments as JSON with tensors beside it, so that loading them runs no code."""

import dataclasses
import functools
import math
from collections import namedtuple
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .tensor_file import CaptureError, TensorFile, digest_text

_MAX_DEPTH = 8
_MAX_ITEMS = 4096
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_ALIGNMENT = 256


def encode(value: Any, tensors: list[Tensor], depth: int = _MAX_DEPTH) -> Any:
    """The JSON for `value`, in which each tensor is an index into `tensors`, to which it is added.

    Raises `CaptureError` for a value that cannot be stored.
    """
    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, Tensor):
        index = next((i for i, known in enumerate(tensors) if known is value), len(tensors))
        tensors[index : index + 1] = [value]
        return {"tensor": index}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": str(value)}
    if isinstance(value, _CONSTANTS):
        return {"torch": str(value).removeprefix("torch.")}
    if isinstance(value, torch.device):
        return {"device": value.type}
    if isinstance(value, list | tuple | Mapping) and len(value) > _MAX_ITEMS:
        raise CaptureError(f"an argument has over {_MAX_ITEMS} items")
    if depth == 0:
        raise CaptureError(f"an argument is nested over {_MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        items = [encode(item, tensors, depth - 1) for item in value]
        if hasattr(value, "_fields"):
            return {"tuple": items, "fields": list(value._fields), "class": _class_name(value)}
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping) and all(type(key) is str for key in value):
        return {"dict": {key: encode(item, tensors, depth - 1) for key, item in value.items()}}
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        fields = {name: encode(getattr(value, name), tensors, depth - 1) for name in names}
        return {"object": fields, "class": _class_name(value)}
    raise CaptureError(f"an argument is a {type(value).__name__}, which a capture cannot store")


def decode(value: Any, tensors: list[Tensor], device: torch.device) -> Any:
    """Reverses `encode`. Any device but the CPU becomes `device`."""

    def inner(item: Any) -> Any:
        return decode(item, tensors, device)

    match value:
        case list():
            return list(map(inner, value))
        case {"tensor": index}:
            return tensors[index]
        case {"float": text}:
            return float(text)
        case {"torch": name} if isinstance(vars(torch).get(name), _CONSTANTS):
            return vars(torch)[name]
        case {"device": kind}:
            return torch.device("cpu") if kind == "cpu" else device
        case {"tuple": items, "fields": fields}:
            kind = _loaded_class(value.get("class", ""), tuple(fields), tuple)
            kind = kind or namedtuple("Fields", fields, rename=True)
            return tuple.__new__(kind, map(inner, items))
        case {"tuple": items}:
            return tuple(map(inner, items))
        case {"dict": items}:
            return {key: inner(item) for key, item in items.items()}
        case {"object": items}:
            kind = _loaded_class(value.get("class", ""), tuple(items), object)
            made = object.__new__(kind) if kind else SimpleNamespace()
            for key, item in items.items():
                object.__setattr__(made, key, inner(item))
            return made
        case dict():
            raise CaptureError(f"the capture has an argument of an unknown form: {str(value)[:80]}")
    return value


def _class_name(value: Any) -> str:
    return f"{type(value).__module__}:{type(value).__qualname__}"


@functools.cache
def _loaded_class(name: str, fields: tuple[str, ...], base: type) -> Any:
    """A loaded subclass of `base` with this name and these fields, or None. It imports nothing.

    The class's module need not match: the job's `__main__` is an imported module in a replay.
    """
    module, _, qualified = name.partition(":")
    found, seen, waiting = None, set(), [base]
    while waiting:
        if id(kind := waiting.pop()) in seen:
            continue
        seen.add(id(kind))
        waiting += type.__subclasses__(kind)
        if kind.__qualname__ != qualified:
            continue
        is_dataclass = base is object and dataclasses.is_dataclass(kind)
        own = [f.name for f in dataclasses.fields(kind)] if is_dataclass else None
        if tuple(own or getattr(kind, "_fields", ())) == fields:
            found = kind if found is None or kind.__module__ == module else found
    return found


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth != 0 and isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item, depth - 1)
    elif depth != 0 and dataclasses.is_dataclass(value):
        yield from tensors_in(getattr(value, "__dict__", None), depth)


def outputs_in(value: Any) -> list[Tensor]:
    """The tensors in a model's result that a gradient can come back for."""
    return list({id(t): t for t in tensors_in(value) if t.grad_fn is not None}.values())


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def memory_span(tensor: Tensor) -> Tensor:
    """A flat view of a strided tensor's memory, from its first element to its last."""
    span = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided((span,), (1,))


def form_of(tensor: Tensor) -> dict[str, Any]:
    """A tensor's *form*: its description in a manifest."""
    return {
        "dtype": dtype_name(tensor.dtype),
        "sizes": list(tensor.shape),
        "strides": list(tensor.stride()),
        "device": tensor.device.type,
        "requires_grad": tensor.requires_grad,
    }


class TensorStage:
    """Host copies of the tensors for one file. Strides are kept, since they choose the kernel."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._forms: list[dict[str, Any]] = []

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def add(
        self, key: str, tensor: Tensor, *, is_private: bool = False, saved: Tensor | None = None
    ) -> dict[str, Any]:
        """Starts a copy of the tensor, without waiting for the GPU, and returns its form.

        A tensor that `is_private` will not change, and so needs no copy if it is on the host.
        `saved` is a flat copy of its memory on the host, to be stored in its place.
        """
        local = _C.local_part(tensor).detach().resolve_conj().resolve_neg()
        if not _C.is_readable(local):
            raise CaptureError(f"{key} is a {type(tensor).__name__} whose elements cannot be read")
        form = form_of(local) | {"key": key, "requires_grad": tensor.requires_grad}
        form["alignment"] = local.data_ptr() % _ALIGNMENT
        if not local.is_contiguous():
            local = memory_span(local)
        if saved is None:
            self.tensors[key] = local.to("cpu", non_blocking=True, copy=not is_private)
        else:
            self.tensors[key] = saved.view(local.shape)
        self._forms.append(form)
        return form

    def complete(self) -> None:
        """Once the copies have arrived, adds each one's digest to its form."""
        for form in self._forms:
            stored = self.tensors[form["key"]]
            form["digest"] = digest_text(stored.as_strided(form["sizes"], form["strides"]))


def restore(
    form: Mapping[str, Any], file: TensorFile, device: torch.device, moves_cpu_tensors: bool
) -> Tensor:
    """Loads a tensor onto `device`, with the strides and alignment that it had in the job.

    One that the job had on the CPU stays there, unless `moves_cpu_tensors` is set.
    """
    dtype = decode({"torch": form["dtype"]}, [], device)
    stored = file.read(form["key"]).reshape(-1).view(dtype)
    target = device if form["device"] != "cpu" or moves_cpu_tensors else torch.device("cpu")
    buffer = torch.empty(stored.numel() + _ALIGNMENT // dtype.itemsize, dtype=dtype, device=target)
    first = (form["alignment"] - buffer.data_ptr()) % _ALIGNMENT // dtype.itemsize
    buffer[first : first + stored.numel()] = stored
    return buffer.as_strided(form["sizes"], form["strides"], first).detach()
