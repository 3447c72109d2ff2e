"""Builds a capture's models, with the function that the user names, and gives them its weights."""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._capture import casts
from .._capture.tensor_file import CaptureError, TensorFile
from .._capture.values import decode, restore
from .._capture.weights import named_weights
from .._frameworks.dtensor import distributed_like
from .._model.wrappers import unwrap, walk


class NoSuchFunction(CaptureError):
    """The factory does not exist. Its own exit status tells the program to try no other node."""

    STATUS = 78


def import_from(place: str, role: str, given: str) -> ModuleType:
    """Imports a module, or a file. `role` and `given` say in an error what the user has named."""
    if place.endswith(".py"):
        if not os.path.isfile(place):
            raise CaptureError(f"{role}'s file {place} does not exist")
        sys.path.insert(0, str(Path(place).parent))
        place = Path(place).stem
    try:
        return importlib.import_module(place)
    except ModuleNotFoundError as error:
        raise CaptureError(f"cannot import {role} {given}: {error}") from None


def build(factory: str, file: TensorFile) -> dict[int, nn.Module]:
    """Calls the factory, `module:function`, and returns its models by their captured numbers."""
    place, _, name = factory.rpartition(":")
    function = getattr(import_from(place, "the factory", factory), name, None)
    if not callable(function):
        raise NoSuchFunction(f"{place} has no function {name}")
    torch.manual_seed(0)
    made = function()
    models = list(made) if isinstance(made, list | tuple) else [made]
    described = file.manifest["models"]
    count = 1 + max(model["number"] for model in described)
    if len(models) < count or not all(isinstance(model, nn.Module) for model in models):
        classes = ", ".join(model["class"] for model in described)
        raise CaptureError(
            f"the factory must return {'a module' if count == 1 else f'{count} modules'} "
            f"({classes}), but gave {', '.join(type(model).__name__ for model in models)}"
        )
    return {model["number"]: unwrap(models[model["number"]]) for model in described}


def load(
    root: nn.Module, described: Any, file: TensorFile, device: torch.device, anew: bool
) -> None:
    """Gives a model the weights, modes and casts that the capture describes.

    With `anew` each weight becomes a new object, without the hooks that a framework has put on it.
    """

    def mismatch(what: str) -> CaptureError:
        source = "script" if anew else "factory"
        return CaptureError(
            f"the {source}'s model is not the capture's {described['class']}: {what}"
        )

    places = {name: (owner, key) for name, owner, key in named_weights(root)}
    originals: dict[str, Any] = {name: o._parameters[key] for name, (o, key) in places.items()}
    loaded: dict[int, nn.Parameter] = {}
    for name, form in described["weights"].items():
        if (weight := originals.get(name)) is None:
            raise mismatch(f"it has no weight {name}")
        if (sizes := list(_C.local_part(weight).shape)) != form["sizes"]:
            raise mismatch(f"its {name} has sizes {sizes}, not {form['sizes']}")
        values = restore(form, file, device, moves_cpu_tensors=True)
        loaded[id(weight)] = parameter = _with_values(weight, values, anew)
        parameter.requires_grad_(form["requires_grad"])
        if "main_grad" in form:  # Megatron's layers may add to it themselves.
            dtype = decode({"torch": form["main_grad"]}, [], device)
            vars(parameter)["main_grad"] = torch.zeros_like(values, dtype=dtype)
    for name, (owner, key) in places.items():
        weight = originals[name]
        if id(weight) not in loaded:
            if name not in described["unused"]:
                raise mismatch(f"it has a weight {name}, which the capture lacks")
            zeros = torch.zeros_like(_C.local_part(weight), device=device)
            loaded[id(weight)] = _with_values(weight, zeros, anew)
        owner._parameters[key] = loaded[id(weight)]
    evaluating = set(described["evaluating"])
    for name, module in walk(root):
        module.training = name not in evaluating
    casts.install(root, described.get("casts", {}), device)


def _with_values(weight: Any, values: Tensor, anew: bool) -> nn.Parameter:
    """A parameter like `weight` that holds `values`. Where it can, it is the same object, since
    the model may refer to that in other ways too."""
    if type(weight) is nn.Parameter and not weight.is_meta and not anew:
        weight.data = values
        return weight
    parameter = nn.Parameter(distributed_like(weight, values), weight.requires_grad)
    vars(parameter).update(vars(weight))
    return parameter
