"""The interface of a framework's adapter."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._model.layout import Layout, Rule
from .._torch.patching import Patch

# A rule for each parameter that a framework has marked, by its module's id and its attribute, and
# the rule for the model's other parameters.
TensorRules = tuple[dict[tuple[int, str], Rule], Rule]


class ShardedWeight(NamedTuple):
    """A weight that is whole only while its framework has gathered it."""

    module: nn.Module
    attribute: str
    nbytes: int  # Of the whole.
    is_whole: Callable[[Any], bool]  # Takes the attribute's present value.


class Framework:
    """An adapter overrides what applies to its framework. It holds no state.

    Each method is asked about every model or optimizer, whichever framework made it, and gives the
    default for those of others.
    """

    patches: tuple[Patch, ...] = ()  # See Note [Patches].
    savers: tuple[Patch, ...] = ()  # Its ways to save a checkpoint. See `savers.saver`.
    # The module and name of each wrapper class whose model may run without a call of the wrapper.
    bypassed_wrappers: tuple[tuple[str, str], ...] = ()
    # The package and name of each function that steps an optimizer only to create its state.
    primers: tuple[tuple[str, str], ...] = ()

    def is_wrapper(self, module: nn.Module) -> bool:
        """Whether `module` only wraps its child `module.module`, and so is left out of names."""
        return False

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        """The rule for the weights inside `module`, if the framework manages that module.

        It may add to `layout`. `is_outermost` says that no module around this one has a rule.
        """
        return None

    def tensor_rules(self, model: nn.Module, layout: Layout) -> TensorRules | None:
        """For a framework that marks single parameters. These rules override `module_rule`."""
        return None

    def sharded_weights(self, module: Any) -> Iterable[ShardedWeight]:
        """The weights that `module` keeps in shards, which a capture must copy while whole."""
        return ()

    def casts(self, module: Any) -> dict[str, torch.dtype | None]:
        """The types to which the framework casts the `inputs` and `outputs` of `module`."""
        return {}

    def release(self, modules: list[Any]) -> None:
        """For a replay of the job's own script: gives those modules that the framework has changed
        their whole weights, with any values, and takes its hooks off them."""

    def steps_taken(self, model: Any) -> int:
        """The framework's own count of steps, from which a resumed job counts on."""
        return 0

    def inner_optimizers(self, optimizer: Any) -> list[Any] | None:
        """The optimizers that one of the framework's own chains together. None for other objects.

        One that it keeps as its attribute `optimizer` is found without this.
        """
        return None
