"""The one open watcher of a process. It ties the recorder, the models and the steps together.

A session starts with hooks alone. When a model is first called in training, the session opens the
log and attaches the extension's sites to that model. From then on the extension records gradients,
activations and collectives by itself, and Python runs only around a model's call and a step's end.
"""

import atexit
import os
import sys
from collections.abc import Callable, Iterable
from multiprocessing.util import Finalize
from typing import Any, ClassVar, NoReturn

import _sdcwatch_loads
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .. import _C
from .._capture.capturer import Capturer
from .._frameworks import FRAMEWORKS
from .._kernels import custom_ops, inductor
from .._model.discovery import ModelDiscovery
from .._model.optimizers import begin_update, find_optimizers, parameters_of
from .._model.wrappers import outermost
from .._torch import module_hooks
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.optimizer_hooks import OptimizerHooks
from .._torch.patching import Patcher
from . import banner
from .admission import AdmissionCheck
from .checkpoints import CheckpointTracker
from .graphs import GraphTracker
from .hook_liveness import HookLivenessCheck
from .own_judge import OwnJudge
from .patch_table import PATCHES, SAVERS
from .recorder import RankRecorder
from .settings import Settings
from .steps import StepTracker
from .stop import announce_stop
from .weights_log import WeightsLog

_RESCAN_STEPS = 64  # How often to look for models and subclasses that have appeared since.
_RECOMPUTE_SEARCH_STEPS = 2  # For how long to look for modules under activation checkpointing.
_FIRST_SEEN_IN_GRAPH = "the model is first called in a CUDA graph's capture; pass it to watch"


class Session:
    """Watches `models`, or without any, whatever the process trains."""

    current: ClassVar["Session | None"] = None

    def __init__(self, models: list[nn.Module], optimizers: list[Any], settings: Settings) -> None:
        self.is_automatic = not models
        self.is_exiting_on_error = False
        self.recorder = RankRecorder(settings)
        self.models = ModelDiscovery(models, self.recorder, settings)
        self.steps = StepTracker(self)
        self.graphs = GraphTracker(self)
        self.weights = WeightsLog(self)
        self.checkpoints = CheckpointTracker(self.recorder, self.weights, self.models.has_weight)
        self.checkpoints.guards_saves = settings.config.stops
        self.judge = OwnJudge(settings.config)
        self._settings = settings
        self._admission = AdmissionCheck(settings.config)
        self._liveness = HookLivenessCheck(self.recorder, bool(settings.activations))
        self._patcher = Patcher(self, PATCHES, self.recorder.note_gap)
        self._hooks: list[RemovableHandle] = []
        self._steps_ended = 0
        self._compiled_kernels = 0
        self._earlier_error = getattr(sys, "last_value", None)
        Session.current = self
        try:
            for optimizer in optimizers:
                self.steps.follow(optimizer)
            self._hooks += OptimizerHooks(self).register()
            self._patcher.open()
            if dist.is_available():
                _C.hook_collectives()
            module_hooks.install(self._on_first_call, self.recorder.note_gap)
            module_hooks.on_recompute(self._on_recompute)
        except BaseException:
            self.detach()
            raise

    def start(self, optimizers: Iterable[Optimizer] = ()) -> _C.TorchMonitor | None:
        """Returns the monitor, and first starts watching if no call of a module has done so.

        No such call is seen where the job runs its model inside a compiled function.
        """
        if self._steps_ended == 0 and not self.models and not self.steps.is_capturing_graph:
            with self.recorder.errors_as_gaps:
                for root in self.models.given() or map(self.models.stand_in_for, optimizers):
                    self._watch(root)
                self._open([])
        elif self._steps_ended % _RESCAN_STEPS == 0 and not self.steps.is_capturing_graph:
            with self.recorder.errors_as_gaps:
                for root in self.models.trained_unseen():
                    self._watch(root)
        return self.recorder.monitor

    @dynamo_skip_recursive
    def note_loss_scale(self, read_scale: Callable[[], float | torch.Tensor | None]) -> None:
        """Takes a function, as the next two do, so that an error in it becomes a gap."""
        with self.recorder.errors_as_gaps:
            if (scale := read_scale()) is not None and (monitor := self.start()):
                if isinstance(scale, torch.Tensor):
                    monitor.set_loss_scale_tensor(scale)
                else:
                    monitor.set_loss_scale(scale)

    @dynamo_skip_recursive
    def note_padding(self, is_padded: Callable[[], bool]) -> None:
        """For a framework whose collectives may carry uninitialised padding."""
        with self.recorder.errors_as_gaps:
            if is_padded() and (monitor := self.start()):
                monitor.expect_padding()

    @dynamo_skip_recursive
    def record_main_grads(self, list_parameters: Callable[[], list[Any]]) -> None:
        """For a framework that sums gradients in each parameter's `main_grad`, past autograd."""
        with self.recorder.errors_as_gaps:
            parameters = list_parameters()
            for model in self.models:
                model.record_main_grads(parameters)

    @dynamo_skip_recursive
    def before_framework_step(self) -> None:
        """Records the weights that the step will overwrite from their master copies."""
        self._stop_if_refused()
        self.recorder.flush_scans()
        with self.recorder.errors_as_gaps:
            for model in self.models:
                model.record_derived(self.steps.outermost_optimizers())

    @dynamo_skip_recursive
    def before_weights_change(self, optimizer: Optimizer | None = None) -> None:
        """`optimizer` is about to step, inside no other."""
        self._stop_if_refused()
        self.recorder.flush_scans()
        if self.models.capturer is not None:
            self.models.capturer.before_update()
        if optimizer is not None:
            with self.recorder.errors_as_gaps:
                begin_update(optimizer)

    def end_step(
        self, state_is_current: bool = True, replayed_graph: bool = False, by_hand: bool = False
    ) -> None:
        """Ends the step, and raises `Stopped` if the job is to stop after it.

        `state_is_current` says that the weights are as this step left them, so that replicas can be
        compared. `by_hand` is for `Watcher.step`.
        """
        if (monitor := self.start()) is None:
            return
        self._stop_if_refused()
        try:
            if self.models.capturer is not None:
                with self.recorder.errors_as_gaps:
                    self.models.capturer.end_step(was_skipped=not by_hand and not replayed_graph)
            self.checkpoints.settle(is_step_over=True)
            if _sdcwatch_loads.has_sharded_checkpoint():
                self.weights.reload()
            self.models.resolve_replicas()
            for model in self.models:
                if state_is_current:
                    model.record_persistent(self.steps.outermost_optimizers())
                model.gradients.end_step()
            if state_is_current:
                self._liveness.end_step(monitor, replayed_graph)
            self.follow_compiled_kernels(monitor)
            if self._steps_ended == 0 and monitor.rank == 0 and self.models:
                line = banner.describe(list(self.models), monitor, self._settings.config)
                print(f"sdcwatch: {line}\n", end="", file=sys.stderr)
            self.judge.start_if_needed(monitor)
            if self._steps_ended % _RESCAN_STEPS == 0:
                self.models.recheck_frozen()
                self._patcher.apply()
        finally:
            self._steps_ended += 1
            self.is_exiting_on_error = False
            monitor.end_step()
            if monitor.should_stop():
                self._stop("on all ranks after the same step")
        custom_ops.show_to_census(_C.is_taking_census())
        if self._settings.on_proof is not None:
            for proof in monitor.take_proofs():
                self._settings.on_proof(proof)
        if self._steps_ended == _RECOMPUTE_SEARCH_STEPS:
            module_hooks.on_recompute(None)

    def is_failing(self) -> bool:
        """Whether an exception is on its way out of the job, or has ended it."""
        last = getattr(sys, "last_value", None)
        is_unhandled = last is not self._earlier_error and not hasattr(sys, "ps1")
        error = last if is_unhandled else sys.exc_info()[1]
        return self.is_exiting_on_error or isinstance(error, Exception)

    def close(self) -> None:
        """Takes the hooks off, and ends the log."""
        if Session.current is not self:
            return
        with self.recorder.errors_as_gaps:
            if not self.is_automatic:
                self._open([])  # So that a job that never trained is not taken for unwatched.
            self.checkpoints.settle(of_all_threads=True)
            if self.recorder.monitor is not None:
                self.recorder.monitor.note_crash() if self.is_failing() else self.weights.pause()
                self._liveness.close(self.recorder.monitor)
            if self.models.capturer is not None:
                self.models.capturer.close()
        self.detach()
        self._admission.close()
        self.recorder.close()
        self.judge.close()

    def detach(self) -> None:
        """Takes the hooks off, and leaves the log alone: in a forked child it is the parent's."""
        Session.current = None
        module_hooks.uninstall()
        inductor.verify_on(None)
        custom_ops.show_to_census(False)
        _C.expect_capture(False)
        for hook in self._hooks:
            hook.remove()
        self._patcher.close()
        self.checkpoints.close()
        self.models.clear()
        self.graphs.clear()

    def follow_compiled_kernels(self, monitor: _C.TorchMonitor) -> None:
        with self.recorder.errors_as_gaps:
            count = inductor.verify_on("cpu" if self.recorder.gpu < 0 else "cuda")
            if count != self._compiled_kernels:
                self._compiled_kernels = count
                monitor.seek_twins()

    def _stop_if_refused(self) -> None:
        is_refused = False
        if (monitor := self.recorder.monitor) is not None and not self._admission.is_settled:
            with self.recorder.errors_as_gaps:
                is_refused = not self.steps.is_capturing_graph and self._admission.must_stop(
                    monitor
                )
        if is_refused:
            self._stop("before its first update")

    def _stop(self, when: str) -> NoReturn:
        self.close()
        if not self.recorder.may_checkpoint():
            self.checkpoints.guards_saves = True
            Patcher(self, SAVERS, lambda gap: None).open()
        raise announce_stop(when)

    def _on_first_call(self, module: nn.Module) -> None:
        if torch.compiler.is_compiling():
            return
        if self.steps.is_capturing_graph:
            if not self.models:
                self.recorder.note_gap(_FIRST_SEEN_IN_GRAPH)
            return
        with self.recorder.errors_as_gaps:
            if (root := self.models.root_of(module, self.steps.known)) is not None:
                self._watch(root)

    def _on_recompute(self, module: nn.Module) -> None:
        with self.recorder.errors_as_gaps:
            for model in self.models:
                model.watch_recomputed(module)

    def _watch(self, root: nn.Module) -> None:
        root = outermost(root)
        if self._open([root]):
            self._patcher.apply()
            if (model := self.models.watch(root)) is not None:
                self.weights.start([model])

    def _open(self, roots: list[nn.Module]) -> bool:
        """Opens the log unless it is open, and returns whether this session is still watching."""
        if Session.current is self and torch.utils.data.get_worker_info() is not None:
            self.detach()  # This is a data-loader worker, forked before training began.
        if self.recorder.monitor is None and Session.current is self:
            weights: list[torch.Tensor] = [p for root in roots for p in root.parameters()]
            weights += [p for optimizer in self.steps.known for p in parameters_of(optimizer)]
            counts = [self.steps.taken_by(o) for o in self.steps.known or find_optimizers(weights)]
            counts += [framework.steps_taken(root) for root in roots for framework in FRAMEWORKS]
            if not self.recorder.open(weights, max(counts, default=0)):
                self.close()
            elif (captures := self._settings.captures) is not None:
                self.models.capturer = Capturer(self.recorder, captures, self.checkpoints)
            # The children of multiprocessing skip atexit.
            Finalize(None, _close_current, exitpriority=0)
        return Session.current is self


@atexit.register
def _close_current() -> None:
    if Session.current is not None:
        Session.current.close()


def _after_fork_in_child() -> None:
    """A child that is forked before training starts may be a rank itself, and keeps the watcher."""
    _C.forget_collectives()
    _C.forget_operations()
    _C.forget_writes()
    if Session.current is not None and Session.current.recorder.monitor is not None:
        _inherited.extend((Session.current.models.capturer, Session.current.graphs.abandon()))
        Session.current.detach()


# Keeps the parent's graphs and capturer alive, since a child must not free what CUDA has.
_inherited: list[object] = []
os.register_at_fork(after_in_child=_after_fork_in_child)
