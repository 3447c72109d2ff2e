"""The one open watcher of a process. It ties the log, the models and the steps together."""

import atexit
import os
from collections.abc import Iterable
from multiprocessing.util import Finalize
from typing import Any, ClassVar

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _C
from .._capture.capturer import Capturer
from .._frameworks import deepspeed
from .._model import optimizers as _optimizers
from .._model.discovery import ModelDiscovery
from .._torch import c10d, module_hooks
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.patching import Patches
from . import patch_table, stop
from .checkpoints import CheckpointTracker
from .hook_liveness import HookLivenessCheck
from .recorder import RankRecorder
from .settings import Settings
from .steps import StepTracker

_STEPS_BETWEEN_LOOKS = 64
_STEPS_OF_SEEKING = 2


class Session:
    """Without `models`, it watches whatever the process trains."""

    current: ClassVar["Session | None"] = None

    def __init__(self, models: list[nn.Module], optimizers: list[Any], settings: Settings) -> None:
        self.is_automatic = not models
        self.recorder = RankRecorder(settings)
        self.models = ModelDiscovery(models, self.recorder, settings)
        self._hook_liveness = HookLivenessCheck(self.recorder, bool(settings.activations))
        self._steps_ended = 0
        self._settings = settings
        self._save_guard = stop.SaveGuard(self.may_checkpoint)
        self._checkpoints = CheckpointTracker(self.recorder, self.models.has_weight)
        self._patches = Patches()
        self.steps = StepTracker(self, self._patches)
        Session.current = self
        try:
            for optimizer in optimizers:
                self.steps.follow(optimizer)
            self._hook_frameworks()
            c10d.hook(self._patches, self.recorder)
            module_hooks.install(self._on_first_call)
            module_hooks.seek(self._on_recompute)
        except BaseException:
            self.detach()
            raise

    def start(self, optimizers: Iterable[Optimizer] = ()) -> _C.TorchMonitor | None:
        """For hooks that may fire although no module was seen, as around a compiled function."""
        if self._steps_ended == 0 and not self.models and not self.steps.capturing:
            with self.recorder:
                for root in self.models.given() or map(self.models.stand_in_for, optimizers):
                    self._watch(root)
                self._open([])
        elif self._steps_ended % _STEPS_BETWEEN_LOOKS == 0 and not self.steps.capturing:
            with self.recorder:
                for root in self.models.trained_unseen():
                    self._watch(root)
        return self.recorder.monitor

    @dynamo_skip_recursive
    def before_update(self) -> None:
        self.recorder.flush_scans()
        with self.recorder:
            for model in self.models:
                model.record_derived()

    @dynamo_skip_recursive
    def before_weights_change(self) -> None:
        self.recorder.flush_scans()
        if self.models.capturer is not None:
            self.models.capturer.before_update()

    def end_step(
        self, state_is_current: bool = True, replayed: bool = False, by_hand: bool = False
    ) -> None:
        if (monitor := self.start()) is None:
            return
        try:
            if self.models.capturer is not None:
                with self.recorder:
                    self.models.capturer.end_step(was_skipped=not by_hand and not replayed)
            self.models.resolve_replicas()
            for model in self.models:
                if state_is_current:
                    model.record_persistent(self.steps.updaters())
                model.gradients.end_step()
            if state_is_current:
                self._hook_liveness.end_step(monitor, replayed)
            if self._steps_ended % _STEPS_BETWEEN_LOOKS == 0:
                self.models.invalidate()
                self._hook_frameworks()
        finally:
            self._steps_ended += 1
            monitor.end_step()
            if monitor.should_stop():
                self.close()
                if not self.may_checkpoint():
                    self._save_guard.hook()
                raise stop.announced("on all ranks after the same step")
        if self._settings.on_proof is not None:
            for proof in monitor.take_proofs():
                self._settings.on_proof(proof)
        if self._steps_ended == _STEPS_OF_SEEKING:
            module_hooks.seek(None)

    def may_checkpoint(self) -> bool:
        return self.recorder.monitor is None or self.recorder.monitor.may_checkpoint()

    def close(self) -> None:
        if Session.current is not self:
            return
        with self.recorder:
            if not self.is_automatic:
                self._open([])  # So that a job that never trained is not taken for unwatched.
            if self.recorder.monitor is not None:
                self._hook_liveness.close(self.recorder.monitor)
            if self.models.capturer is not None:
                self.models.capturer.close()
        self.detach()
        self.recorder.close()

    def detach(self) -> None:
        Session.current = None
        module_hooks.remove()
        self.steps.close()
        self._patches.undo()
        self._save_guard.unhook()
        self._checkpoints.close()
        self.models.clear()

    def _on_first_call(self, module: nn.Module) -> None:
        if self.steps.capturing or torch.compiler.is_compiling():
            return
        with self.recorder:
            if (root := self.models.root_of(module, self.steps.known)) is not None:
                self._watch(root)

    def _on_recompute(self, module: nn.Module) -> None:
        with self.recorder:
            for model in self.models:
                model.follow_part(module)

    def _watch(self, root: nn.Module) -> None:
        if self._open([root]):
            self._hook_frameworks()  # The job may have imported them since.
            self.models.watch(root)

    def _open(self, roots: list[nn.Module]) -> bool:
        if Session.current is self and torch.utils.data.get_worker_info() is not None:
            self.detach()  # It was forked before training began.
        if self.recorder.monitor is None and Session.current is self:
            weights: list[torch.Tensor] = [p for root in roots for p in root.parameters()]
            weights += [p for o in self.steps.known for p in _optimizers.parameters_of(o)]
            optimizers = self.steps.known or _optimizers.holding(weights)
            taken = [_optimizers.steps_taken(optimizer) for optimizer in optimizers]
            taken += [deepspeed.steps_taken(root) for root in roots]
            if not self.recorder.open(weights, max(taken, default=0)):
                self.close()
            elif self._settings.captures is not None:
                self.models.capturer = Capturer(
                    self.recorder, self._settings.captures, self._checkpoints
                )
            Finalize(
                None, _close_current, exitpriority=0
            )  # multiprocessing's children skip atexit.
        return Session.current is self

    def _hook_frameworks(self) -> None:
        patch_table.hook(self._patches, self.steps, self._before_reduction)
        self._checkpoints.hook()
        if self._settings.config.stops:
            self._save_guard.hook()

    @dynamo_skip_recursive
    def _before_reduction(self, parameters: Iterable[Any]) -> None:
        with self.recorder:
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
    if Session.current is not None and Session.current.recorder.monitor is not None:
        _inherited.append(Session.current.models.capturer)
        Session.current.detach()


# A child must not free its parent's CUDA or pinned tensors.
_inherited: list[Capturer | None] = []
os.register_at_fork(after_in_child=_leave_to_parent)
