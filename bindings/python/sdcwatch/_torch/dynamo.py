"""Keeps the compiler out of sdcwatch's functions when they run between compiled graphs.

Unlike `torch.compiler.disable`, these marks cost nothing and break no graph.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Action = eval_frame._FrameAction


def _mark(function: _Function, callees: eval_frame._FrameAction) -> _Function:
    strategy = eval_frame._FrameExecStrategy(_Action.SKIP, callees)
    eval_frame.set_code_exec_strategy(getattr(function, "__func__", function).__code__, strategy)
    return function


def dynamo_skip_frame(function: _Function) -> _Function:
    """For one that calls the job's code, which is compiled as it would have been."""
    return _mark(function, _Action.DEFAULT)


def dynamo_skip_recursive(function: _Function) -> _Function:
    """For one that calls none."""
    return _mark(function, _Action.SKIP)
