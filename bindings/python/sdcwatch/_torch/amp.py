"""Follows `GradScaler`, which scales the gradients and may skip the optimizer's step."""

from typing import Any

from .dynamo import dynamo_skip_recursive
from .patching import Original, Patch, Session

SCALE_UNKNOWN = "the loss scale is unknown, and routine overflows may be taken for faults"


@dynamo_skip_recursive
def _note_scale(session: Session, scaler: Any) -> None:
    # The public `get_scale` would wait for the GPU.
    session.note_loss_scale(lambda: getattr(scaler, "_scale", None))


def scale(session: Session, original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    scaled = original(scaler, *args, **kwargs)
    _note_scale(session, scaler)
    return scaled


def _step(session: Session, original: Original, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    _note_scale(session, scaler)  # A compiled call of `scale` does not reach its wrapper.
    optimizer = args[0] if args else kwargs.get("optimizer")
    return session.steps.run_framework_step(optimizer, original, scaler, *args, **kwargs)


PATCHES = (
    Patch("torch.amp", "GradScaler.scale", scale, SCALE_UNKNOWN),
    Patch("torch.amp", "GradScaler.step", _step, "steps that the scaler skips are not counted"),
)
