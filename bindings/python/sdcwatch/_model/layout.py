from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from .._C import TensorRef
from .ranks import ALONE, Ranks


@dataclass(frozen=True)
class Weight:
    """A parameter, and what other ranks have of it."""

    name: str
    source: TensorRef
    gradient: TensorRef | None  # The tensor that autograd gives its gradient to.
    peers: Ranks = ALONE  # They compute its gradient too, from other data.
    copies: Ranks = ALONE  # They hold the same bytes.
    derived: bool = False  # Each step replaces it, from a master copy or by an all-gather.
    master: str | None = None  # Its attribute with a master copy that `copies` share.
    same_gradient: bool = False  # `copies` have the same `grad` after a backward pass.


@dataclass(frozen=True)
class FlatGradient:
    """A tensor that autograd gives the gradients of many parameters to, end to end."""

    name: str
    source: TensorRef
    segments: list[tuple[str, int]]  # Names and sizes. Padding has no name.
    peers: Ranks


# What a wrapper says of the weights inside it.
Rule = Callable[[Weight, nn.Parameter], Weight]
