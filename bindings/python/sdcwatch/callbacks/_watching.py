"""What the callbacks share."""

from typing import TYPE_CHECKING

from torch import nn

from .._api.watch import metrics_of, watch
from .._runtime.session import Session
from .._runtime.settings import Options

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Watching:
    """Takes the settings of `watch`. A job that is watched already keeps its own."""

    def __init__(self, **settings: "Unpack[Options]") -> None:
        self._settings = settings

    def _begin(self, model: nn.Module) -> None:
        if Session.current is None or (Session.current.is_automatic and self._settings):
            watch(model, **self._settings)

    def _metrics(self) -> dict[str, float]:
        return metrics_of(Session.current)
