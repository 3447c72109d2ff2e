"""Learns which ranks hold each weight that no framework manages, from how it has been updated."""

from collections import Counter
from dataclasses import replace

from torch import nn

from .. import _C
from .._runtime.settings import in_job
from .._torch.internals import process_group_named
from .layout import Rule, Weight
from .ranks import ALONE, Ranks, of_group

_METRIC_ELEMENTS = 32  # A collective of fewer elements is taken to carry metrics, such as a loss.


def shared_by(ranks: Ranks) -> Rule:
    return lambda weight, _parameter: replace(weight, peers=ranks, copies=ranks)


def follow(model: nn.Module) -> None:
    """Has the extension note the gradients that reach these weights, in any kind of update."""
    for parameter in model.parameters():
        _C.gradient_origin(parameter)


def is_reduced(model: nn.Module) -> bool:
    """Whether an all-reduced gradient has reached any of its weights."""
    return any(_C.gradient_origin(parameter)[0] is not None for parameter in model.parameters())


def is_silent() -> bool:
    """Whether the ranks have exchanged no more than metrics in this step."""
    return _C.traffic().moved < _METRIC_ELEMENTS


def carrier(model: nn.Module) -> str | None:
    """The group that has all-reduced the most in this step, if that could be the gradients."""
    for name, count in Counter(_C.traffic().all_reduced).most_common(1):
        sizes = (weight.numel() for weight in model.parameters() if weight.requires_grad)
        if count >= _METRIC_ELEMENTS and 2 * count >= sum(sizes):
            return name
    return None


def learn(model: nn.Module, may_presume: bool) -> Rule:
    """A weight that only all-reduced gradients have updated is a replica in their group. So is a
    frozen one, if all the trained ones are. The rest, such as experts, are presumed to be."""
    origins = {id(p): _C.gradient_origin(p) for p in model.parameters() if p.requires_grad}
    counts = Counter(name for name, _ in origins.values() if name is not None)
    usual = counts.most_common(1)[0][0] if counts else carrier(model) if may_presume else None
    if usual is None or not in_job():
        return shared_by(ALONE)
    ranks = {name: of_group(process_group_named(name)) for name in (usual, *counts)}
    is_uniform = bool(counts) and {*origins.values()} <= {(usual, False), (None, False)}

    def rule(weight: Weight, parameter: nn.Parameter) -> Weight:
        name, had_own_gradient = origins.get(id(parameter), (None, False))
        if name is None and is_uniform and not parameter.requires_grad:
            name = usual
        if name is None:
            return replace(weight, copies=ranks[usual], presumed=True)
        return replace(weight, peers=ranks[name], copies=ranks[name], presumed=had_own_gradient)

    return rule
