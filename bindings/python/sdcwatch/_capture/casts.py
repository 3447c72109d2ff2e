"""The casts that wrappers add to a model's calls. A factory's plain model lacks them."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.utils import _apply_to_tensors

from .._model.survey import unwrap, walk
from .._torch.patching import is_a
from . import environment
from .values import decode


def survey(root: nn.Module) -> dict[str, dict[str, Any]]:
    """By module: the type of its `inputs`, of its `outputs`, and its `autocast`."""
    found: dict[str, dict[str, Any]] = {}
    for name, module in walk(root):
        casts = _of_fsdp(module) | _of_replaced_forward(module)
        if casts := {key: cast for key, cast in casts.items() if cast is not None}:
            found[name] = found.get(name, {}) | casts
    return found


def install(root: nn.Module, casts: Mapping[str, Any], device: torch.device) -> None:
    for name, module in walk(root):
        if name in casts and unwrap(module) is module:
            vars(module)["forward"] = functools.partial(_run, module.forward, casts[name], device)


def _name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _of_fsdp(module: Any) -> dict[str, Any]:
    if is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        policy = module._get_fsdp_state()._mp_policy
    elif is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        policy = module.mixed_precision
    else:
        return {}
    return {
        "inputs": _name(policy.param_dtype) if policy.cast_forward_inputs else None,
        "outputs": _name(getattr(policy, "output_dtype", None)),
    }


def _of_replaced_forward(module: nn.Module) -> dict[str, Any]:
    """Accelerate, and so the Trainer, puts autocast around one instance's `forward`."""
    casts: dict[str, Any] = {}

    def look(function: Any) -> bool:
        function = getattr(function, "__func__", function)
        if function is inspect.getattr_static(type(module), "forward"):
            return True  # What the class does, the factory's model does too.
        if is_a(function, "accelerate.utils.operations", "ConvertOutputsToFp32"):
            casts["outputs"] = "float32"
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # It is empty.
                if isinstance(cast := cell.cell_contents, torch.autocast) and cast._enabled:
                    casts["autocast"] = {cast.device: _name(cast.fast_dtype)}
        return False

    if (forward := vars(module).get("forward")) is not None:
        inspect.unwrap(forward, stop=look)
    return casts


def _run(
    forward: Callable[..., Any], casts: Any, device: torch.device, /, *args: Any, **kwargs: Any
) -> Any:
    args, kwargs = _cast((args, kwargs), casts.get("inputs"), device)
    if "autocast" not in casts:
        return _cast(forward(*args, **kwargs), casts.get("outputs"), device)
    with environment.autocasting(casts["autocast"], device):
        output = forward(*args, **kwargs)
    return _cast(output, casts.get("outputs"), device)


def _cast(value: Any, name: str | None, device: torch.device) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        dtype = decode({"torch": name}, [], device)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return value if name is None else _apply_to_tensors(cast, value)
