"""The adapter for `torch.distributed.pipelining`."""

from typing import Any

from .. import _C
from .._torch.patching import Original, Patch, Session
from .base import Framework


def _infer_shapes(_: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline runs each stage and its loss on uninitialised memory, which must not be recorded.

    It does so at the start, and again after each evaluation.
    """
    was_evaluating = _C.set_evaluating(True)
    _C.pause_collectives(True)
    try:
        return original(*args, **kwargs)
    finally:
        _C.pause_collectives(False)
        _C.set_evaluating(was_evaluating)


def _weights_backward(_: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Zero-bubble schedules train through `torch.autograd.grad`, which is otherwise ignored."""
    _C.set_grad_accumulates(True)
    try:
        return original(*args, **kwargs)
    finally:
        _C.set_grad_accumulates(False)


class Pipelining(Framework):
    patches = (
        *(
            Patch(
                "torch.distributed.pipelining",
                f"stage._PipelineStageBase._prepare_{direction}_infra",
                _infer_shapes,
                "a pipeline's first run, on uninitialised memory, is recorded as training",
                with_overrides=True,
            )
            for direction in ("forward", "backward")
        ),
        Patch(
            "torch.distributed.pipelining",
            "stage._PipelineStageBase.backward_weight_one_chunk",
            _weights_backward,
            "the gradients of zero-bubble pipelines are not recorded",
        ),
    )
