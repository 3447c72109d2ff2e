"""Describes a model: its names, and which ranks hold or compute each of its weights."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from .._C import TensorRef
from .ranks import ALONE, Ranks


@dataclass(frozen=True)
class Weight:
    """A parameter, and what other ranks have of it."""

    name: str
    source: TensorRef
    gradient: TensorRef | None  # The tensor that autograd gives its gradient to, if there is one.
    peers: Ranks = ALONE  # The ranks that compute its gradient too, from other data.
    copies: Ranks = ALONE  # The ranks that hold the same bytes.
    derived: bool = False  # Each step overwrites it, from a master copy or by an all-gather.
    master: str | None = None  # The parameter's attribute with a master copy that `copies` share.
    same_gradient: bool = False  # `copies` have the same `grad` after a backward pass.
    presumed: bool = False  # `copies` may differ by design. The judge goes by whether they agree.
    # The tensor in whose `main_grad` a framework sums the gradient, if that is not `source`.
    summed_in: TensorRef | None = None


@dataclass(frozen=True)
class FlatGradient:
    """A tensor in which autograd puts the gradients of many parameters, end to end."""

    name: str
    source: TensorRef
    segments: list[tuple[str, int]]  # Each parameter's name and size. Padding has no name.
    peers: Ranks


# Takes a weight as a lone process would have it, and adds what a framework does with it.
Rule = Callable[[Weight, nn.Parameter], Weight]


@dataclass
class Layout:
    """What `survey` finds in a model. It keeps no module or tensor alive."""

    # A wrapper has the name of the module that it wraps. This has the outermost of each name.
    modules: dict[str, weakref.ref[nn.Module]] = field(default_factory=dict)
    layers: list[str] = field(default_factory=list)  # Whose outputs are recorded by default.
    weights: list[Weight] = field(default_factory=list)
    flat_gradients: list[FlatGradient] = field(default_factory=list)
    # Each says whether a wrapper is leaving gradients unreduced, as under DDP's `no_sync`.
    no_sync_checks: list[Callable[[], bool]] = field(default_factory=list)
    model_parallel: Ranks = ALONE  # The ranks that compute each call of the model between them.
    is_unwrapped: bool = False  # Some weights are under no framework, which would say who has them.
    has_padding: bool = False  # Its gradients are reduced together with uninitialised memory.

    def peers_of(self, module: str) -> Ranks:
        """The ranks that run the same module on other data."""
        prefix = f"{module}." if module else ""
        parts: list[FlatGradient | Weight] = [*self.flat_gradients, *self.weights]
        shared = [part for part in parts if not part.peers.is_alone]
        inside = (part for part in shared if part.name.startswith(prefix))
        return next(inside, shared[0]).peers if shared else ALONE
