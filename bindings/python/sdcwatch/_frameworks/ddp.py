"""The adapter for torch's DistributedDataParallel."""

import weakref
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._model.layout import Layout, Rule, Weight
from .._model.ranks import ALONE, of_group
from .._torch.patching import Original, Patch, Session
from .base import Framework


def _joined_step(
    session: Session, original: Original, hook: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Under `Join`, a rank that is out of data answers the others' collectives for one step."""
    result = original(hook, *args, **kwargs)
    with session.recorder.errors_as_gaps:
        if hook.ddp.require_forward_param_sync:
            if any(any(optimizer.state.values()) for optimizer in session.steps.known):
                session.models.stop_comparing("this rank's optimizer sat out steps under Join")
            session.end_step(state_is_current=False)
    return result


class Ddp(Framework):
    patches = (
        Patch(
            "torch.nn.parallel",
            "distributed._DDPJoinHook.main_hook",
            _joined_step,
            "a rank that runs out of data under Join stops counting steps",
            condition=dist.is_available,
        ),
    )

    def is_wrapper(self, module: nn.Module) -> bool:
        return isinstance(module, (DistributedDataParallel, nn.DataParallel))

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        if not isinstance(module, DistributedDataParallel):
            return None
        reference = weakref.ref(module)
        layout.no_sync_checks.append(
            lambda: (ddp := reference()) is not None and not ddp.require_backward_grad_sync
        )
        ranks = of_group(module.process_group)
        named = module.module.named_parameters()
        ignored = {id(weight) for name, weight in named if name in module.parameters_to_ignore}
        # Post-local SGD lets the replicas drift apart between its averagings.
        hooks = [getattr(hook, "__name__", "") for hook, _ in getattr(module, "_comm_hooks", ())]
        copies = ALONE if "post_localSGD_hook" in hooks else ranks

        def rule(weight: Weight, parameter: nn.Parameter) -> Weight:
            if id(parameter) in ignored:
                return weight
            return replace(weight, peers=ranks, copies=copies, same_gradient=True)

        return rule
