"""Reads from optimizers: their parts, their parameters, their state and their step counts."""

import gc
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _C
from .._frameworks import FRAMEWORKS
from .._torch.patching import instances_of

# The packages whose optimizers keep the same state on every replica. Others may keep state that
# differs from rank to rank by design, as sharded Muon and Shampoo do.
_REPLICATING = (
    "torch.optim.",
    "apex.optimizers.",
    "transformer_engine.pytorch.optimizers.",
    "deepspeed.ops.",
    "transformers.optimization",
)
_PRIMERS = {name: package for framework in FRAMEWORKS for package, name in framework.primers}


def torch_optimizers(optimizer: Any) -> Iterator[Optimizer]:
    """The torch optimizers that do the work, inside any wrappers such as Accelerate's."""
    if (inner := getattr(optimizer, "__dict__", {}).get("optimizer")) is not None:
        yield from torch_optimizers(inner)
    elif isinstance(optimizer, Optimizer):
        yield optimizer
    else:
        for part in _framework_parts(optimizer) or ():
            yield from torch_optimizers(part)


def is_optimizer(value: Any) -> bool:
    """A framework's optimizer counts even if it is empty, as on a rank that trains nothing."""
    return any(torch_optimizers(value)) or _framework_parts(value) is not None


def _framework_parts(optimizer: Any) -> list[Any] | None:
    for framework in FRAMEWORKS:
        if (parts := framework.inner_optimizers(optimizer)) is not None:
            return parts
    return None


def is_being_primed() -> bool:
    """Whether the step under way only creates an optimizer's state, as frameworks do before a load.

    Scripts import the functions that do so by name, so only the call stack can tell.
    """
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        package = _PRIMERS.get(frame.f_code.co_name)
        if package is not None and frame.f_globals.get("__name__", "").startswith(package):
            return True
    return False


def parameters_of(optimizer: Optimizer) -> Iterator[torch.Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def find_optimizers(weights: list[torch.Tensor]) -> list[Optimizer]:
    """The process's optimizers that train any of these weights.

    It searches the heap, since nothing else tells of an optimizer before its first step.
    """
    gc.collect()  # A discarded one must not count on some ranks alone.
    wanted = set(map(id, weights))
    initialised = (o for o in instances_of([Optimizer]) if "param_groups" in vars(o))
    return [o for o in initialised if not wanted.isdisjoint(map(id, parameters_of(o)))]


def states_of(optimizers: Iterable[Optimizer]) -> list[tuple[Any, bool]]:
    """Each optimizer's state, and whether all ranks that share a weight have the same."""
    return [(optimizer.state, _has_replicated_state(optimizer)) for optimizer in optimizers]


def begin_update(optimizer: Optimizer) -> None:
    """Has the extension note its settings and gradients. `_C.end_update` must follow."""
    kind = type(optimizer)
    # Others may take a norm over all weights, as LAMB does.
    is_separable = kind.__module__.startswith("torch.optim.") and kind is not torch.optim.LBFGS
    _C.begin_update(list(optimizer.param_groups), kind.__name__, is_separable)


def _has_replicated_state(optimizer: Optimizer) -> bool:
    bases = type(optimizer).__mro__
    return any(kind.__module__.startswith(_REPLICATING) for kind in bases if kind is not Optimizer)


def steps_taken(optimizer: Optimizer) -> int:
    """The step count that a checkpoint has put in its state. It may wait for the GPU."""
    holders = (*optimizer.state.values(), *optimizer.param_groups)
    counts = [h["step"] for h in holders if isinstance(h, dict) and "step" in h]
    numbers = (
        c for c in counts if isinstance(c, int | float) or torch.is_tensor(c) and c.numel() == 1
    )
    return max(map(int, numbers), default=0)
