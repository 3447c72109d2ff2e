"""Notes the casts that wrappers add to a model's calls, and repeats them in a replay."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .._frameworks import FRAMEWORKS
from .._model.wrappers import unwrap, walk
from .._torch.internals import map_tensors
from .._torch.patching import is_instance
from . import environment
from .values import decode, dtype_name


def survey(root: nn.Module) -> dict[str, dict[str, Any]]:
    """For each module that casts: the types of its `inputs` and `outputs`, and its `autocast`."""
    found: dict[str, dict[str, Any]] = {}
    for name, module in walk(root):
        dtypes = (item for framework in FRAMEWORKS for item in framework.casts(module).items())
        casts = {key: dtype_name(dtype) for key, dtype in dtypes if dtype is not None}
        if casts := casts | _of_replaced_forward(module):
            found[name] = found.get(name, {}) | casts
    return found


def install(root: nn.Module, casts: Mapping[str, Any], device: torch.device) -> None:
    """Makes the modules of `root` cast as `survey` found that the job's did."""
    for name, module in walk(root):
        if name in casts and unwrap(module) is module:
            vars(module)["forward"] = functools.partial(_run, module.forward, casts[name], device)


def _of_replaced_forward(module: nn.Module) -> dict[str, Any]:
    """Accelerate, and so the Trainer, puts autocast around one instance's `forward`."""
    casts: dict[str, Any] = {}

    def inspect_wrapper(function: Any) -> bool:
        function = getattr(function, "__func__", function)
        if function is inspect.getattr_static(type(module), "forward"):
            return True  # What the class does, the factory's model does too.
        if is_instance(function, "accelerate.utils.operations", "ConvertOutputsToFp32"):
            casts["outputs"] = "float32"
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # It is empty.
                if isinstance(cast := cell.cell_contents, torch.autocast) and cast._enabled:
                    casts["autocast"] = {cast.device: dtype_name(cast.fast_dtype)}
        return False

    if (forward := vars(module).get("forward")) is not None:
        inspect.unwrap(forward, stop=inspect_wrapper)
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

    return value if name is None else map_tensors(cast, value)
