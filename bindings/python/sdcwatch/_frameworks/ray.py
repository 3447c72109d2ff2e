"""The adapter for Ray Train, whose workers are killed when the training function has returned."""

from typing import Any

from .._torch.patching import Original, Patch, Session, argument
from .base import Framework


def _shut_down(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    session.close()
    return original(*args, **kwargs)


def _persist(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """`ray.train.report` copies a checkpoint from a temporary folder to the run's storage."""
    kept = original(*args, **kwargs)
    with session.recorder.errors_as_gaps:
        kind = kept.filesystem.type_name
        place = kept.path if kind == "local" else f"{kind}://{kept.path}"
        session.checkpoints.note_copy(argument(args, kwargs, 1, "checkpoint").path, place)
    return kept


class Ray(Framework):
    patches = (
        Patch("ray.train.torch", "config._shutdown_torch", _shut_down, "logs are never closed"),
        Patch(
            "ray.train.v2._internal.execution.storage",
            "StorageContext.persist_current_checkpoint",
            _persist,
            "checkpoints are known only by their temporary names",
        ),
    )
