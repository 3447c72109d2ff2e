"""The one open watcher of a process. It ties the log, the models and the steps together."""

import atexit
import os
from collections.abc import Iterable
from multiprocessing.util import Finalize
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from . import _C, _collectives, _deepspeed, _framework_steps, _optimizers, _stop, _taps
from ._capture.capturer import Capturer
from ._checkpoints import Checkpoints
from ._dynamo import hidden
from ._imported import Patches
from ._log import Log
from ._models import Models
from ._runtime.settings import Settings
from ._silence import Silence
from ._steps import Steps

_STEPS_BETWEEN_LOOKS = 64
_STEPS_OF_SEEKING = 2


class Session:
    """Without `models`, it watches whatever the process trains."""

    current: ClassVar["Session | None"] = None

    def __init__(self, models: list[nn.Module], optimizers: list[Any], settings: Settings) -> None:
        self.is_automatic = not models
        self.log = Log(settings)
        self.models = Models(models, self.log, settings)
        self._silence = Silence(self.log, bool(settings.activations))
        self._steps_ended = 0
        self._settings = settings
        self._save_guard = _stop.SaveGuard(self.may_checkpoint)
        self._checkpoints = Checkpoints(self.log, self.models.has_weight)
        self._patches = Patches()
        self.steps = Steps(self, self._patches)
        Session.current = self
        try:
            for optimizer in optimizers:
                self.steps.follow(optimizer)
            self._hook_frameworks()
            _collectives.hook(self._patches, self.log)
            _taps.install(self._meet)
            _taps.seek(self._meet_run_again)
        except BaseException:
            self.detach()
            raise

    def start(self, optimizers: Iterable[Optimizer] = ()) -> _C.TorchMonitor | None:
        """For hooks that may fire although no module was seen, as around a compiled function."""
        if self._steps_ended == 0 and not self.models and not self.steps.capturing:
            with self.log:
                for root in self.models.given() or map(self.models.stand_in_for, optimizers):
                    self._watch(root)
                self._open([])
        elif self._steps_ended % _STEPS_BETWEEN_LOOKS == 0 and not self.steps.capturing:
            with self.log:
                for root in self.models.trained_unseen():
                    self._watch(root)
        return self.log.recording

    @hidden
    def before_update(self) -> None:
        self.log.flush_scans()
        with self.log:
            for model in self.models:
                model.record_derived()

    @hidden
    def before_weights_change(self) -> None:
        self.log.flush_scans()
        if self.models.capturer is not None:
            self.models.capturer.before_update()

    def end_step(
        self, state_is_current: bool = True, replayed: bool = False, by_hand: bool = False
    ) -> None:
        if (recording := self.start()) is None:
            return
        try:
            if self.models.capturer is not None:
                with self.log:
                    self.models.capturer.end_step(was_skipped=not by_hand and not replayed)
            self.models.settle()
            for model in self.models:
                if state_is_current:
                    model.record_persistent(self.steps.updaters())
                model.gradients.end_step()
            if state_is_current:
                self._silence.end_step(recording, replayed)
            if self._steps_ended % _STEPS_BETWEEN_LOOKS == 0:
                self.models.look_again()
                self._hook_frameworks()
        finally:
            self._steps_ended += 1
            recording.end_step()
            if recording.should_stop():
                self.close()
                if not self.may_checkpoint():
                    self._save_guard.hook()
                raise _stop.announced("on all ranks after the same step")
        if self._settings.on_proof is not None:
            for proof in recording.take_proofs():
                self._settings.on_proof(proof)
        if self._steps_ended == _STEPS_OF_SEEKING:
            _taps.seek(None)

    def may_checkpoint(self) -> bool:
        return self.log.recording is None or self.log.recording.may_checkpoint()

    def close(self) -> None:
        if Session.current is not self:
            return
        with self.log:
            if not self.is_automatic:
                self._open([])  # So that a job that never trained is not taken for unwatched.
            if self.log.recording is not None:
                self._silence.close(self.log.recording)
            if self.models.capturer is not None:
                self.models.capturer.close()
        self.detach()
        self.log.close()

    def detach(self) -> None:
        Session.current = None
        _taps.remove()
        self.steps.close()
        self._patches.undo()
        self._save_guard.unhook()
        self._checkpoints.close()
        self.models.clear()

    def _meet(self, module: nn.Module) -> None:
        if self.steps.capturing or torch.compiler.is_compiling():
            return
        with self.log:
            if (root := self.models.root_of(module, self.steps.known)) is not None:
                self._watch(root)

    def _meet_run_again(self, module: nn.Module) -> None:
        with self.log:
            for model in self.models:
                model.follow_part(module)

    def _watch(self, root: nn.Module) -> None:
        if self._open([root]):
            self._hook_frameworks()  # The job may have imported them since.
            self.models.watch(root)

    def _open(self, roots: list[nn.Module]) -> bool:
        if Session.current is self and torch.utils.data.get_worker_info() is not None:
            self.detach()  # It was forked before training began.
        if self.log.recording is None and Session.current is self:
            weights: list[torch.Tensor] = [p for root in roots for p in root.parameters()]
            weights += [p for o in self.steps.known for p in _optimizers.parameters_of(o)]
            optimizers = self.steps.known or _optimizers.holding(weights)
            taken = [_optimizers.steps_taken(optimizer) for optimizer in optimizers]
            taken += [_deepspeed.steps_taken(root) for root in roots]
            if not self.log.open(weights, max(taken, default=0)):
                self.close()
            elif self._settings.captures is not None:
                self.models.capturer = Capturer(
                    self.log, self._settings.captures, self._checkpoints
                )
            Finalize(
                None, _close_current, exitpriority=0
            )  # multiprocessing's children skip atexit.
        return Session.current is self

    def _hook_frameworks(self) -> None:
        _framework_steps.hook(self._patches, self.steps, self._before_reduction)
        self._checkpoints.hook()
        if self._settings.config.stops:
            self._save_guard.hook()

    @hidden
    def _before_reduction(self, parameters: Iterable[Any]) -> None:
        with self.log:
            listed = list(parameters)
            for model in self.models:
                model.record_main_grads(listed)


@atexit.register
def _close_current() -> None:
    if Session.current is not None:
        Session.current.close()


def _leave_to_parent() -> None:
    """A child that is forked before training starts may be a rank itself, and keeps the watcher."""
    _C.forget_collectives()
    _C.forget_operations()
    if Session.current is not None and Session.current.log.recording is not None:
        _inherited.append(Session.current.models.capturer)
        Session.current.detach()


# A child must not free its parent's CUDA or pinned tensors.
_inherited: list[Capturer | None] = []
os.register_at_fork(after_in_child=_leave_to_parent)
