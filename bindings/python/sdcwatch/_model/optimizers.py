"""What can be read from an optimizer."""

import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .._frameworks import megatron

# Others may keep state that differs from rank to rank by design, as sharded Muon and Shampoo do.
_REPLICATING = (
    "torch.optim.",
    "apex.optimizers.",
    "transformer_engine.pytorch.optimizers.",
    "deepspeed.ops.",
    "transformers.optimization",
)


def torch_optimizers(optimizer: Any) -> Iterator[Optimizer]:
    """Those that do the work, inside the wrappers of Accelerate, Megatron and DeepSpeed."""
    chained = (
        vars(optimizer).get("chained_optimizers") if megatron.is_optimizer(optimizer) else None
    )
    if chained is not None:
        for link in chained:
            yield from torch_optimizers(link)
    elif (inner := getattr(optimizer, "__dict__", {}).get("optimizer")) is not None:
        yield from torch_optimizers(inner)
    elif isinstance(optimizer, Optimizer):
        yield optimizer


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def holding(weights: list[torch.Tensor]) -> list[Optimizer]:
    """The process's optimizers of any of these. Nothing else tells of one before its first step."""
    gc.collect()  # A discarded one must not count on some ranks alone.
    wanted = set(map(id, weights))
    made = (o for o in gc.get_objects() if issubclass(type(o), Optimizer))
    whole = (optimizer for optimizer in made if "param_groups" in vars(optimizer))
    return [o for o in whole if not wanted.isdisjoint(map(id, parameters_of(o)))]


def has_replicated_state(optimizer: Optimizer) -> bool:
    family = type(optimizer).__mro__
    return any(kind.__module__.startswith(_REPLICATING) for kind in family if kind is not Optimizer)


def steps_taken(optimizer: Optimizer) -> int:
    """As the optimizer's own state says after a checkpoint is loaded. It may wait for the GPU."""
    holders = (*optimizer.state.values(), *optimizer.param_groups)
    counts = [h["step"] for h in holders if isinstance(h, dict) and "step" in h]
    numbers = (
        c for c in counts if isinstance(c, int | float) or torch.is_tensor(c) and c.numel() == 1
    )
    return max(map(int, numbers), default=0)


def learning_rates(optimizer: Optimizer) -> list[float]:
    """Those that are tensors are left out, since reading them would wait for the GPU."""
    return [rate for g in optimizer.param_groups if isinstance(rate := g.get("lr"), float)]
