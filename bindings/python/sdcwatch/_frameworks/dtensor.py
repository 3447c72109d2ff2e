"""The adapter for DTensor, on which torch's tensor parallelism and FSDP2 are built."""

import functools
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._model.layout import Layout, Rule, Weight
from .._model.ranks import of_mesh
from .._torch.patching import is_instance
from .base import Framework, TensorRules


def is_dtensor(value: object) -> bool:
    return is_instance(value, "torch.distributed.tensor", "DTensor")


def distributed_like(whole: Any, part: Tensor) -> Tensor:
    """`part` as this rank's share of a DTensor like `whole`, or as it is if `whole` is plain."""
    if not is_dtensor(whole):
        return part
    from torch.distributed.tensor import DTensor

    mesh, placements = whole.device_mesh, whole.placements
    return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())


class MeshSurvey:
    """Reads the placements of one model's DTensors. `rules` has a rule for each of them."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.ranks = functools.cache(of_mesh)
        self._layout = layout
        self.rules: dict[tuple[int, str], Rule] = {
            (id(module), key): self.describe
            for module in model.modules()
            for key, parameter in module._parameters.items()
            if is_dtensor(parameter)
        }

    def describe(self, weight: Weight, tensor: Any, data_dims: int = 0) -> Weight:
        """The mesh's first `data_dims` dimensions are data-parallel, and the rest split a call."""
        mesh, layout = tensor.device_mesh, self._layout
        split = self.ranks(mesh, tuple(range(data_dims, mesh.ndim)))
        layout.model_parallel = max(
            layout.model_parallel, split, key=lambda r: len(r.members or ())
        )
        dims = tuple(i for i, placement in enumerate(tensor.placements) if placement.is_replicate())
        copies = self.ranks(mesh, dims)
        return replace(weight, peers=copies, copies=copies)


class DTensors(Framework):
    def tensor_rules(self, model: nn.Module, layout: Layout) -> TensorRules | None:
        first: Any = next(filter(is_dtensor, model.parameters()), None)
        if first is None:
            return None
        # Tensor parallelism leaves a weight plain if every rank of the mesh holds all of it.
        ranks = of_mesh(first.device_mesh)
        rules = MeshSurvey(model, layout).rules
        return rules, lambda weight, _: replace(weight, peers=ranks, copies=ranks)
