"""The adapters for the Trainer of Transformers, which TRL builds on, Lightning and torchtitan.

They train through torch's own wrappers, so all that they need concerns their checkpoints.
"""

import contextlib
import os
from typing import Any

from .._C import Extent, Saver
from .._torch.patching import Original, Session, argument
from .._torch.savers import saver
from .base import Framework


def _save_trainer(
    session: Session, original: Original, trainer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    folder = None
    with contextlib.suppress(AttributeError, TypeError):  # Then its files are noticed one by one.
        run = trainer._get_output_dir(trial=argument(args, kwargs, 1, "trial"))
        folder = os.path.join(run, f"checkpoint-{trainer.state.global_step}")
    with session.checkpoints.saving(Saver.file, folder, Extent.entry_point, is_shared=True):
        return original(trainer, *args, **kwargs)


def _save_lightning(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Each file is a whole checkpoint, such as `last.ckpt` beside the epoch's."""
    with session.checkpoints.saving(Saver.file, argument(args, kwargs, 2, "path"), Extent.whole):
        return original(*args, **kwargs)


def _save_managed(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """If it returns a future, another process is still writing the folder."""
    checkpoints, folder = session.checkpoints, argument(args, kwargs, 1, "checkpoint_id")
    with checkpoints.saving(Saver.torch_distributed, folder, is_shared=True) as save:
        future = original(*args, **kwargs)
        if future is not None and save is not None:
            save.is_deferred = True
    if future is not None:
        with session.recorder.errors_as_gaps:
            future.add_done_callback(lambda done: checkpoints.end(save, done.exception() is None))
    return future


class Transformers(Framework):
    savers = (
        saver("transformers.trainer", "Trainer._save_checkpoint", _save_trainer, "the Trainer"),
    )


class Lightning(Framework):
    savers = tuple(
        saver(
            f"{package}.plugins.io",
            "TorchCheckpointIO.save_checkpoint",
            _save_lightning,
            "Lightning",
        )
        for package in ("lightning.fabric", "lightning_fabric")
    )


class Torchtitan(Framework):
    primers = (("torchtitan", "init_optim_state"),)
    # Its default is torch.distributed.checkpoint, and this package is the alternative.
    savers = (
        saver(
            "torch_checkpointing.checkpoint_manager",
            "CheckpointManager.save",
            _save_managed,
            "torch_checkpointing",
        ),
    )
