"""Keeps Dynamo, torch's compiler, out of sdcwatch's functions when they run between its graphs.

Unlike `torch.compiler.disable`, these marks cost nothing per call and break no graph.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _skip(function: _Function, action_in_callees: str) -> _Function:
    # This runs as sdcwatch is imported. The table of patches reports a torch without these names.
    with contextlib.suppress(AttributeError, TypeError):
        frames = torch._C._dynamo.eval_frame
        actions = frames._FrameAction
        strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, action_in_callees))
        frames.set_code_exec_strategy(getattr(function, "__func__", function).__code__, strategy)
    return function


def dynamo_skip_frame(function: _Function) -> _Function:
    """Keeps Dynamo out of this function's own frame. The job's code that it calls is compiled."""
    return _skip(function, "DEFAULT")


def dynamo_skip_recursive(function: _Function) -> _Function:
    """Keeps Dynamo out of this function and all that it calls, which must not be the job's code."""
    return _skip(function, "SKIP")
