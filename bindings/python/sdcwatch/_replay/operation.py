"""Runs a captured operation, which needs no model."""

import ast
import contextlib
import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .. import _C
from .._capture import environment
from .._capture.tensor_file import OPERANDS, CaptureError, TensorFile
from .._capture.values import decode, dtype_name, restore
from .kernels import Code, kernel_of, value_of
from .tracer import Tracer

# An argument has torch's name for its type, which its stored operand may lack.
_TYPES = {
    "Bool": torch.bool,
    "Byte": torch.uint8,
    "Char": torch.int8,
    "Short": torch.int16,
    "Int": torch.int32,
    "Long": torch.int64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Float": torch.float32,
    "Double": torch.float64,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_MIN_TILE = 8


@dataclass
class Invocation:
    operation: Any
    args: list[Any]
    kwargs: dict[str, Any]
    # For a kernel that the tracer cannot see: the tensors that it may write.
    written: list[Tensor] | None = None


@dataclass
class Product:
    """alpha * left * right + beta * addend, for one batch."""

    left: Tensor
    right: Tensor
    addend: Tensor | None
    alpha: float
    beta: float


class OperationReplay:
    """One captured operation, as `trace.Work`.

    With a `tile`, it runs ever larger parts of a product around that element of the result.
    """

    def __init__(
        self, file: TensorFile, device: torch.device, tile: int | None, code: Code
    ) -> None:
        self.file = file
        self._code = code
        self.device = device
        self.names: dict[int, str] = {}
        self._tile = tile
        known: dict[str, Any] = file.manifest or file.metadata
        place = known.get("site", "").partition(" in ")[2]
        self._module = known.get("module", place.partition(" (")[0])
        self._phase = known.get("phase", "backward" if "Backward" in place else "forward")
        self.facts: dict[str, Any] = {
            "job_id": known["job_id"],
            "run": known.get("run", ""),
            "rank": int(known["rank"]),
            "step": int(known["step"]),
            "variant": "whole" if tile is None else f"tiles around {tile}",
            "notes": [],
            "shows_symptom": None,
            "matches_job": None,
        }
        if "settings" in known:
            environment.apply_settings(known["settings"])
        elif "accumulation" in known:
            environment.apply_accumulation(known["accumulation"], device)

    def run(self, tracer: Tracer) -> None:
        whole = load(self.file, self.device, self._code)
        calls = [whole] if self._tile is None else list(_tiles(whole, self._tile))
        tracer.modules, tracer.phase = [self._module], self._phase
        torch.manual_seed(0)
        with tracer.tracing():
            for call in calls:
                result = call.operation(*call.args, **call.kwargs)
                name = self.file.metadata.get("operation", "")
                for tensor in () if call.written is None else tree_leaves((call.written, result)):
                    if isinstance(tensor, Tensor):
                        tracer.add_result(name, self._module, tensor)


def load(file: TensorFile, device: torch.device, code: Code | None = None) -> Invocation:
    if file.kind == OPERANDS:
        return _from_operands(file, device, code or Code())
    manifest = file.manifest
    inputs = [restore(f, file, device, manifest["device"] == "cpu") for f in manifest["inputs"]]
    args, kwargs = decode(manifest["arguments"], inputs, device)
    if manifest["device"] == "cpu" and "device" in kwargs:
        kwargs["device"] = device
    return _checked(manifest["operation"], list(args), kwargs)


def _find(name: str, code: Code | None) -> Any:
    space, _, rest = name.partition("::")
    base, _, overload = rest.partition(".")
    is_allowed = space == "aten" or bool(rest and code and code.modules)
    packet = getattr(getattr(torch.ops, space), base, None) if is_allowed else None
    found = getattr(packet, overload or "default", None)
    if not isinstance(found, torch._ops.OpOverload):
        advice = "name its module with --import" if rest else "only its own program can run it"
        raise CaptureError(f"{name} is no operation of torch's, so {advice}")
    return found


def _checked(
    name: str, args: list[Any], kwargs: dict[str, Any], code: Code | None = None
) -> Invocation:
    """Accepts only an operation that computes on tensors, so that a capture cannot open files."""
    operation = _find(name, code)
    names = {argument.name for argument in operation._schema.arguments}
    if "filename" in names or not any(isinstance(x, Tensor) for x in tree_leaves((args, kwargs))):
        raise CaptureError(f"{name} is not replayed, since it does not compute on tensors")
    return Invocation(operation, args, kwargs)


def _from_operands(file: TensorFile, device: torch.device, code: Code) -> Invocation:
    """Rebuilds a call from the operands that a verifier kept. docs/formats.md has the format."""
    metadata = file.metadata
    operands = json.loads(metadata["operands"])

    def view(index: int, shape: Any) -> Tensor:
        operand = operands[index]
        dtype = _TYPES.get(shape["dtype"]) or _C.dtype_named(operand["dtype"])
        form = (
            operand | shape | {"key": str(index), "dtype": dtype_name(dtype), "device": device.type}
        )
        if operand["access"] != "write":
            return restore(form, file, device, moves_cpu_tensors=True)
        return torch.empty_strided(form["sizes"], form["strides"], dtype=dtype, device=device)

    if "alpha" in metadata and not metadata["operation"].startswith("aten::"):
        left, right, result, *addend = (view(i, operand) for i, operand in enumerate(operands))
        factors = {name: float(metadata[name]) for name in ("alpha", "beta")}
        if left.dtype != right.dtype or left.element_size() < 2:
            raise CaptureError(
                f"torch has no product of {left.dtype} by {right.dtype} to replay it with"
            )
        first = (addend or [result])[0].to(left.dtype)
        return _checked("aten::baddbmm", [first, left, right], factors)

    arguments = json.loads(metadata["arguments"])
    if isinstance(arguments, dict):
        return _launch(file, operands, arguments, device, code)

    def rebuild(given: Any) -> Any:
        if isinstance(given, str):
            return _constant(given)
        if isinstance(given, list):
            return [rebuild(member) for member in given]
        if given["operand"] is None:  # It is not read.
            value = torch.zeros(given["sizes"], dtype=_TYPES.get(given["dtype"]), device=device)
        else:
            value = view(given["operand"], given)
        return [value] if given["list"] else value

    args, kwargs = [], {}
    declared = _find(metadata["operation"], code)._schema.arguments
    for argument, given in zip(declared, arguments, strict=False):
        value = rebuild(given)
        if argument.kwarg_only:
            kwargs[argument.name] = value
        else:
            args.append(value)
    return _checked(metadata["operation"], args, kwargs, code)


def _launch(
    file: TensorFile, operands: Any, arguments: Any, device: torch.device, code: Code
) -> Invocation:
    """Rebuilds a call that went past the dispatcher. Its tensors may share an operand."""

    @functools.cache
    def bytes_of(index: int) -> Tensor:
        size = file.read(str(index)).nbytes
        flat = {"key": str(index), "dtype": "uint8", "sizes": [size], "strides": [1]}
        return restore(operands[index] | flat | {"device": device.type}, file, device, True)

    def view(form: Any) -> Tensor:
        if form["operand"] is None:
            if 0 not in form["sizes"]:
                raise CaptureError("a tensor on another device was not kept")
            return torch.zeros(form["sizes"], dtype=_TYPES.get(form["dtype"]), device=device)
        dtype = _TYPES.get(form["dtype"]) or _C.dtype_named(operands[form["operand"]]["dtype"])
        rest = bytes_of(form["operand"])[form["offset"] :]
        whole = rest[: len(rest) - len(rest) % dtype.itemsize].view(dtype)
        return whole.as_strided(form["sizes"], form["strides"])

    call = arguments["call"]
    kernel = kernel_of(file.metadata["operation"], call, code)
    tensors = [view(form) for form in arguments["tensors"]]
    written = [
        tensor
        for tensor, form in zip(tensors, arguments["tensors"], strict=True)
        if form["operand"] is not None and operands[form["operand"]]["access"] != "read"
    ]
    args, kwargs = (value_of(call[key], tensors) for key in ("args", "kwargs"))
    return Invocation(kernel, list(args), kwargs, written)


def _constant(text: str) -> Any:
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(text)
    with contextlib.suppress(ValueError):
        return float(text)
    return text


def product_of(call: Invocation, element: int = 0) -> Product:
    """The call as one plain product. Of a batched call, it takes the one with `element`."""
    if call.written is not None:
        raise CaptureError("only a matrix product of torch's can run without torch")
    name = call.operation._schema.name.removeprefix("aten::").rstrip("_")
    if name not in ("mm", "bmm", "addmm", "baddbmm"):
        raise CaptureError(
            f"only a matrix product can run without torch, and this is {call.operation.name()}; "
            "give the vendor the capture of the operation, which needs torch but no model"
        )
    operands: list[Any] = call.args[:3] if "add" in name else [None, *call.args[:2]]
    addend, left, right = operands
    beta = float(call.kwargs.get("beta", 1)) if addend is not None else 0
    addend = addend.expand(*left.shape[:-1], right.size(-1)) if beta != 0 else None
    if left.dim() == 3:
        batch = element // (left.size(1) * right.size(2))
        left, right, addend = left[batch], right[batch], None if addend is None else addend[batch]
    return Product(left, right, addend, float(call.kwargs.get("alpha", 1)), beta)


def _tiles(call: Invocation, element: int) -> Iterator[Invocation]:
    """Products of tiles around `element`, smallest first, with full depth and the same layout."""
    whole = product_of(call, element)
    rows, columns = whole.left.size(0), whole.right.size(1)
    row, column = divmod(element % (rows * columns), columns)
    size = _MIN_TILE
    while True:
        down, across = (slice(at - at % size, at - at % size + size) for at in (row, column))
        factors = [_packed(whole.left[down]), _packed(whole.right[:, across])]
        if whole.addend is None and whole.alpha == 1:
            yield Invocation(torch.ops.aten.mm.default, factors, {})
        else:
            addend = factors[0].new_zeros(1) if whole.addend is None else whole.addend[down, across]
            if addend.dim() == 2 and addend.stride(0) == 0:  # A bias has a kernel of its own.
                addend = addend[0]
            scales = {"alpha": whole.alpha, "beta": whole.beta}
            yield Invocation(torch.ops.aten.addmm.default, [addend.contiguous(), *factors], scales)
        if size >= max(rows, columns):
            return
        size *= 2


def _packed(matrix: Tensor) -> Tensor:
    is_by_columns = matrix.stride(0) < matrix.stride(1)
    return matrix.t().contiguous().t() if is_by_columns else matrix.contiguous()
