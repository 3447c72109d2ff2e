"""Follows the `step` of every torch optimizer, through torch's global hooks."""

import functools
import sys
from types import FunctionType, MethodType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from .. import _C
from .dynamo import dynamo_skip_frame
from .patching import Patch, Session

_CLOSURE_TYPES = (FunctionType, MethodType, functools.partial)
# Torch puts this one wrapper, which calls the hooks, around the `step` of every optimizer class.
_STEP = Patch("torch.optim", "Optimizer.profile_hook_step", None, "nested optimizers end steps")
_STEP_CODE = None if _STEP.missing() else Optimizer.profile_hook_step(lambda: None).__code__
PATCHES = (_STEP,)


class OptimizerHooks:
    """Tells a session when the weights are about to change, and when an optimizer has stepped.

    An optimizer may step another inside its own step, as ZeroRedundancyOptimizer does. Only the
    outermost one counts.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._running: list[int] = []  # The ids of the optimizers in `step`, outermost first.

    def register(self) -> list[RemovableHandle]:
        return [
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        ]

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        if self._running:
            del self._running[_enclosing_steps() :]
        self._running.append(id(optimizer))
        outermost = optimizer if len(self._running) == 1 else None

        # Given a closure, as by Lightning, an optimizer runs the model before it updates. Callables
        # of other types are left alone, since the optimizer may do more with them than call them.
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not isinstance(closure, _CLOSURE_TYPES):
            self._session.before_weights_change(outermost)
            return None

        @dynamo_skip_frame
        def run_closure(*given: Any, **named: Any) -> Any:
            _C.end_update()  # L-BFGS calls it again in the middle of its step.
            loss = closure(*given, **named)
            self._session.before_weights_change(outermost)
            return loss

        if len(args) > 1:
            return (args[0], run_closure, *args[2:]), kwargs
        return args, kwargs | {"closure": run_closure}

    def _after_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        del self._running[_enclosing_steps() if len(self._running) > 1 else 0 :]
        if not self._running:
            _C.end_update()
            self._session.steps.note_stepped(optimizer)
        elif self._running[0] != id(optimizer):  # Otherwise it has called `super().step()`.
            self._session.steps.nested.add(optimizer)


def _enclosing_steps() -> int:
    """How many optimizers' steps enclose the one whose hook is running.

    Torch calls no hook when a step raises, so an entry of `_running` may be left over from one that
    did. Only the call stack can tell that from nesting. A job with neither never gets here.
    """
    frame: Any = sys._getframe()
    count = 0
    while frame := frame.f_back:
        count += frame.f_code is _STEP_CODE
    return max(count - 1, 0)
