"""For Lightning's Trainer."""

from typing import Any

from lightning.pytorch import Callback

from ._watching import Watching


class SdcwatchCallback(Watching, Callback):
    """Watches the module, and gives the metrics to each logger every `log_every_n_steps`."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(pl_module)
        self._logged_at = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_others: Any, **_named: Any) -> None:
        if 0 < trainer.log_every_n_steps <= trainer.global_step - self._logged_at:
            self._logged_at = trainer.global_step
            for logger in trainer.loggers:
                logger.log_metrics(self._metrics(), step=trainer.global_step - 1)
