"""Wraps the calls that tell when weights are loaded, when a peer may save, and how a job ends."""

import sys
from typing import Any

import torch.distributed as dist

from .patching import Original, Patch, Session, argument


def _load_state_dict(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    session.weights.reload()
    return result


def _barrier(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    with session.recorder.errors_as_gaps:
        session.checkpoints.settle()
        session.weights.barrier()
    return original(*args, **kwargs)


def _set_default_group(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """`destroy_process_group` calls this. By the time of the exit, the model may be gone."""
    if argument(args, kwargs, 0, "pg") is None and not session.is_failing():
        with session.recorder.errors_as_gaps:
            session.weights.pause()
    return original(*args, **kwargs)


def _prime_optimizer(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """`get_state_dict` steps an optimizer that has no state yet, with zeros. That is no step."""
    optimizer = argument(args, kwargs, 0, "optim")
    if not getattr(optimizer, "state", True):
        session.steps.primed.add(optimizer)
    with session.steps.ignoring():
        return original(*args, **kwargs)


def _exit(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Hydra and many scripts handle an exception by exiting, of which atexit learns nothing."""
    session.is_exiting_on_error = bool(args and args[0]) and isinstance(
        sys.exc_info()[1], Exception
    )
    return original(*args, **kwargs)


_UNVOUCHED = "a checkpoint that one rank saves last may not be cleared"
PATCHES = (
    Patch("sys", "exit", _exit, "a job that has crashed may look clean"),
    Patch(
        "torch.nn",
        "Module.load_state_dict",
        _load_state_dict,
        "a checkpoint that is loaded after training has begun is not followed",
    ),
    Patch(
        "torch.distributed",
        "ProcessGroup.barrier",
        _barrier,
        _UNVOUCHED,
        condition=dist.is_available,
    ),
    Patch(
        "torch.distributed",
        "distributed_c10d._update_default_pg",
        _set_default_group,
        _UNVOUCHED,
        condition=dist.is_available,
    ),
    Patch(
        "torch.distributed.checkpoint.state_dict",
        "_init_optim_state",
        _prime_optimizer,
        "a job that resumes may count its steps afresh",
    ),
)
