"""`watch`, and the `Watcher` that it returns."""

import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._C import ConfigError, Extent, Saver
from .._model.optimizers import is_optimizer
from .._runtime.session import Session
from .._runtime.settings import Options, Settings, is_disabled

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack


class Watcher:
    """What `watch` returns. Watching goes on if it is discarded, and ends at exit."""

    def __init__(self, _session: Session | None) -> None:
        self._session = _session

    def record_loss(self, loss: torch.Tensor | float) -> None:
        """Keeps the loss in the evidence, without waiting for the GPU. It is never judged."""
        if torch.compiler.is_compiling() or (session := self._open_session()) is None:
            return
        with session.recorder.errors_as_gaps:
            if not isinstance(loss, torch.Tensor):
                loss = torch.tensor(float(loss), dtype=torch.float64, device="cpu")
            if monitor := session.start():
                monitor.record_loss(loss)

    def step(self) -> None:
        """Ends a step. Only a loop that has no optimizer needs it."""
        if (session := self._open_session()) is not None:
            with session.recorder.errors_as_gaps:
                session.end_step(by_hand=True)

    def capture(self) -> None:
        """Captures the step under way, for `sdcwatch replay`. Between steps, it is the next one."""
        if torch.compiler.is_compiling() or (session := self._open_session()) is None:
            return
        with session.recorder.errors_as_gaps:
            session.start()
            if session.models.capturer is not None:
                session.models.capturer.request()

    def record_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Declares a checkpoint that sdcwatch does not notice by itself: a file, a folder or a URL.

        Call it once the checkpoint is complete, and before the next step. One rank's will do.
        """
        path = os.fspath(path)
        if (session := self._open_session()) is not None:
            save = session.checkpoints.begin(Saver.file, path, Extent.entry_point)
            session.checkpoints.note_staged(save)
            session.checkpoints.end(save)

    def may_checkpoint(self) -> bool:
        """False under `on_fault="stop"` once any rank has a proof. It reads a file."""
        return self._session is None or self._session.recorder.may_checkpoint()

    def metrics(self) -> dict[str, float]:
        """Numbers for a dashboard, named `sdcwatch/…`. It waits for neither the GPU nor the disk.

        It is empty before the first step, and where watching is turned off.
        """
        return metrics_of(self._session)

    def close(self) -> None:
        """Takes the hooks off, and ends the log."""
        if self._session is not None:
            self._session.close()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type["Watcher"], tuple[None]]:
        """A trainer that holds its watcher can be copied. The copied watcher does nothing."""
        return Watcher, (None,)

    def _open_session(self) -> Session | None:
        return self._session if self._session is Session.current else None


def metrics_of(session: Session | None) -> dict[str, float]:
    monitor = session.recorder.monitor if session is not None else None
    values = monitor.metrics() if monitor is not None else {}
    return {f"sdcwatch/{name}": value for name, value in values.items()}


def watch(
    model: nn.Module | Sequence[nn.Module], optimizer: Any = None, **options: "Unpack[Options]"
) -> Watcher:
    """Records evidence of this rank's training, for `sdcwatch analyze` to judge.

    Every rank calls it, at the same point of the program. `model` and `optimizer` may be lists, and
    may be wrapped before or after. Steps follow `optimizer`, or without one, whichever trains the
    model. Raises `ConfigError` for a bad setting. Once it has returned, nothing raises but
    `Stopped`, and that only when asked for.
    """
    models = list(model) if isinstance(model, list | tuple) else [model]
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if optimizer is None:
        optimizers = []
    if not models or not all(isinstance(each, nn.Module) for each in models):
        raise TypeError(f"watch takes a module or a list of them, but got {_describe(model)}")
    for each in optimizers:
        if not is_optimizer(each):
            raise TypeError(
                f"watch takes an optimizer or a list of them, but got {_describe(each)}"
            )
    if is_disabled():
        return Watcher(None)

    settings = Settings.read(options)
    if (earlier := Session.current) is not None:
        if not earlier.is_automatic:
            raise ConfigError(
                "this process has an open watcher; close it, or pass all models to one call"
            )
        if earlier.recorder.monitor is not None:
            note = "this job is watched already, so the arguments of watch() have no effect"
            print(f"sdcwatch: warning: {note}", file=sys.stderr)
            return Watcher(earlier)
        earlier.close()
    return Watcher(Session(models, optimizers, settings))  # type: ignore[arg-type]


def _describe(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(type(item).__name__ for item in value)}]"
    return f"a {type(value).__name__}"
