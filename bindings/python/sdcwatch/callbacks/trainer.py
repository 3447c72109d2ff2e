"""For the Trainer of Transformers, and so for TRL."""

from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from .._torch.patching import instances_of
from ._watching import Watching


class SdcwatchCallback(Watching, TrainerCallback):  # type: ignore[misc]
    """Watches the Trainer's model, and adds the metrics to each of its logs."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._begin(given["model"])
        # The Trainer puts its reporters first, where they would miss what is added after them.
        for handler in instances_of([CallbackHandler]):
            handler.callbacks.sort(key=lambda callback: callback is not self)

    def on_log(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        given["logs"].update(metrics := self._metrics())
        if state.log_history:
            state.log_history[-1].update(metrics)
