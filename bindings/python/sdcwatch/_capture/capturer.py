"""Follows a rank's steps, and copies one to the host when a capture is asked for."""

import os
import weakref
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._C import CaptureReason
from .._model.ranks import Ranks
from .._runtime.checkpoints import CheckpointTracker
from .._runtime.recorder import ErrorsAsGaps, RankRecorder
from .._runtime.settings import CaptureSettings
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.internals import is_being_traced
from . import command, environment
from .backup import GpuBackup
from .context import ModelCall, RollingContext, is_in_graph
from .tensor_file import CaptureError
from .values import TensorStage
from .weights import WeightCopier
from .writer import PendingWrite, Writer


@dataclass
class _PendingCapture:
    """A capture that is being put together."""

    reason: CaptureReason
    step: int
    symptom: dict[str, Any] | None = None
    only_joins: bool = False  # Write it only if another member of the group has claimed the step.
    stage: TensorStage = field(default_factory=TensorStage)
    weights: dict[int, WeightCopier] = field(default_factory=dict)
    models: dict[int, dict[str, Any]] = field(default_factory=dict)
    missing: str | None = None  # Why it has no weights.


class Capturer:
    """Keeps the rolling context, and puts captures together for the `Writer`.

    A step that is known in advance is *planned*, and copied as it runs. Any other is copied just
    before the update, which is the last moment at which its weights exist. If the host hears of a
    GPU's NaN later than that, the weights come from the GPU's backup.
    """

    def __init__(
        self, recorder: RankRecorder, settings: CaptureSettings, checkpoints: CheckpointTracker
    ) -> None:
        assert recorder.monitor is not None
        self._recorder = recorder
        self._errors_as_gaps = ErrorsAsGaps(recorder, _C.CostPart.captures)
        self._monitor = recorder.monitor
        self._settings = settings
        self._checkpoints = checkpoints
        self._context = RollingContext(settings.context_steps, settings.context_bytes, recorder.gpu)
        self._writer = Writer(
            recorder.monitor, settings.folder, settings.job_bytes, settings.in_full
        )
        has_backup = recorder.gpu >= 0 and settings.in_full
        self._backup = GpuBackup(recorder.monitor, self._weights_to_back_up) if has_backup else None
        self._unobserved_step = recorder.monitor.step  # Its scans have not all arrived.
        self._roots: dict[str, weakref.ref[nn.Module]] = {}
        self._members = [recorder.monitor.rank]
        self._step: int | None = None
        self._updates = 0
        self._generators: dict[str, Tensor] = {}  # Before the last replay of a CUDA graph.
        self._has_updated = False
        self._has_other_stages = False
        self._plan: _PendingCapture | None = None
        self._next_plan: _PendingCapture | None = None

    def add(self, prefix: str, root: nn.Module, model_parallel: Ranks) -> int:
        """Adds a model, and returns its number in captures."""
        known = self._roots.get(prefix)
        if self._backup is not None and (known is None or known() is not root):
            self._backup.invalidate()
        self._roots[prefix] = weakref.ref(root)
        self._members = max(self._members, list(model_parallel.members or ()), key=len)
        self._monitor.enable_captures(self._members[0], len(self._members) == 1)
        return list(self._roots).index(prefix)

    @dynamo_skip_recursive
    def enter(self, model: int, module: nn.Module, args: Any, kwargs: Any) -> ModelCall | None:
        """Before a call of a model. If it returns a call, pass that to `leave`."""
        with self._errors_as_gaps:
            if not _C.in_training_forward() or is_being_traced():
                return None
            if is_in_graph(self._recorder.gpu):
                return self._context.enter_graph(model, module, (args, kwargs))
            step = self._monitor.step
            if step != self._step:
                self._begin(step)
            if (plan := self._plan) is not None and model not in plan.weights:
                self._survey(plan, model)
                if plan.missing is None:
                    plan.weights[model].copy_when_gathered(self._recorder.errors_as_gaps)
            return self._context.enter(
                model, module, (args, kwargs), step, self._updates, plan is not None
            )
        return None

    @dynamo_skip_recursive
    def leave(self, call: ModelCall, output: Any) -> None:
        with self._errors_as_gaps:
            if is_in_graph(self._recorder.gpu):
                self._context.leave(call, output, in_full=False)
                return
            self._context.leave(call, output, self._plan is not None)
            self._monitor.note_model_call(*self._context.take_cost())
            if self._plan is not None and not self._plan.weights[call.model].is_sharded:
                self._take(self._plan, call.model)

    def take_graphed_calls(self) -> list[ModelCall]:
        """Those of the CUDA graph whose capture is ending."""
        calls, self._context.graphed = self._context.graphed, []
        return calls

    @dynamo_skip_recursive
    def before_replay(self, calls: list[ModelCall]) -> None:
        """The graph may hold the update too, so a planned capture takes the weights now."""
        with self._errors_as_gaps:
            if self._monitor.step != self._step:
                self._begin(self._monitor.step)
            self._generators = environment.generator_states(self._recorder.gpu)
            for call in calls:
                if (plan := self._plan) is not None and call.model not in plan.weights:
                    self._survey(plan, call.model)
                    if plan.weights[call.model].is_sharded:
                        plan.missing = "the weights are sharded, and are whole only in a CUDA graph"
                    self._take(plan, call.model)

    @dynamo_skip_recursive
    def after_replay(self, calls: list[ModelCall]) -> None:
        with self._errors_as_gaps:
            for call in calls:
                self._context.add_replayed(
                    call, self._monitor.step, self._updates, self._generators
                )
            self._monitor.note_model_call(*self._context.take_cost())

    def request(self) -> None:
        """Asks for a capture of the step under way, or between steps, of the next."""
        plan = _PendingCapture(CaptureReason.call, self._monitor.step)
        self._monitor.note_captured(plan.step)
        if self._plan is None:
            self._next_plan = plan

    @dynamo_skip_recursive
    def before_update(self) -> None:
        """Before each optimizer changes the weights. The step's first call decides on a capture."""
        if is_in_graph(self._recorder.gpu):
            return
        with self._errors_as_gaps:
            try:
                if not self._has_updated and not is_being_traced():
                    if self._backup is not None:
                        self._backup.guard_update()
                    self._decide(may_wait=True)
            finally:
                self._updates += 1
                self._has_updated = True

    def end_step(self, was_skipped: bool) -> None:
        """If no optimizer has run, the update `was_skipped`, or else was made in another way."""
        if not self._has_updated:
            self._updates += 0 if was_skipped else 1
            self._decide(may_wait=True)
        if self._plan is not None:
            self._finish(self._plan)
        self._has_updated = False
        self._has_other_stages = self._has_other_stages or _C.traffic().messages != 0

    def close(self) -> None:
        """Writes what is pending. A job that raises on a NaN still has that step's weights here."""
        try:
            self._monitor.catch_up()
            self._decide(may_wait=False)
            if self._plan is not None:
                self._finish(self._plan)
        finally:
            self._writer.close()

    def _begin(self, step: int) -> None:
        """At a step's first call of a model, plans its capture if one is scheduled."""
        self._step = step
        self._context.forget_before(step, self._unobserved_step)
        self._plan, self._next_plan = self._next_plan, None
        reason = self._monitor.take_scheduled_capture()
        if self._settings.step == step and self._settings.rank in (None, *self._members):
            reason = CaptureReason.request
        if self._plan is None and reason is not None:
            self._plan = _PendingCapture(reason, step)
            self._monitor.note_captured(step)

    def _decide(self, may_wait: bool) -> None:
        """Captures an unplanned step now, if the monitor or the user has asked for one.

        Sharded weights cannot be copied now. With `may_wait`, the next step is planned instead.
        """
        self._unobserved_step = self._monitor.unobserved_step
        request = self._monitor.take_capture_request()
        if self._plan is not None:  # It is copied already, and so serves for the symptom too.
            if request is not None and request[1] == self._plan.step:
                self._plan.symptom = self._plan.symptom or request[2]
            return
        plan = _PendingCapture(*request) if request is not None else self._next_plan
        if plan is None or not self._context.calls:
            return
        if all(call.step != plan.step for call in self._context.calls):
            if request is not None:
                self._monitor.ask_for_capture(CaptureReason.follow_up)
            return
        for model in {call.model for call in self._context.calls}:
            self._survey(plan, model)
        self._next_plan = None
        if self._backup is not None and plan.step < self._monitor.step:
            updates = next(call.updates for call in self._context.calls if call.step == plan.step)
            for weights in plan.weights.values():
                if (backup := self._backup.of_step(plan.step)) is not None:
                    weights.backup, weights.updates = backup, updates
        if any(weights.is_sharded for weights in plan.weights.values()):
            if may_wait and plan.reason != CaptureReason.nan:
                plan.weights.clear()
                self._next_plan = plan
                return
            plan.missing = "the weights are sharded, and are whole only during a step"
        self._finish(plan)

    def _survey(self, plan: _PendingCapture, model: int) -> None:
        """Lists a model's weights for the capture, and checks that there is room for them."""
        if (root := list(self._roots.values())[model]()) is None:
            root, plan.missing = nn.Module(), "the job had deleted its model"
        plan.weights[model] = WeightCopier(root, plan.stage, f"model{model}", self._updates)
        nbytes = sum(weights.nbytes for weights in plan.weights.values())
        if nbytes * len(self._members) > self._settings.job_bytes:
            plan.missing = "the weights are larger than job_capture_bytes"
        # Torch rounds pinned blocks up to a power of two.
        elif nbytes * (2 if self._recorder.gpu >= 0 else 1) > _spare_host_bytes():
            plan.missing = "the host has too little free memory for a copy of the weights"

    def _weights_to_back_up(self) -> list[Tensor] | None:
        plan = _PendingCapture(CaptureReason.nan, self._monitor.step)
        for model, root in enumerate(self._roots.values()):
            if root() is not None:
                self._survey(plan, model)
        if plan.missing or any(weights.is_sharded for weights in plan.weights.values()):
            return None
        tensors = [tensor for weights in plan.weights.values() for tensor in weights.unsharded]
        return tensors if all(tensor.is_cuda for tensor in tensors) else None

    def _take(self, plan: _PendingCapture, model: int) -> None:
        if plan.missing is None and model not in plan.models:
            try:
                plan.models[model] = plan.weights[model].take()
            except CaptureError as error:
                plan.missing = f"the weights cannot be copied: {error}"

    def _finish(self, plan: _PendingCapture) -> None:
        """Copies what is still to be copied, and hands the capture to the writer."""
        self._plan = None
        for weights in plan.weights.values():
            weights.remove_hooks()
        if self._writer.is_too_busy(plan.reason, plan.step):
            return
        for model in plan.weights:
            self._take(plan, model)
        first = plan.step - self._settings.context_steps + 1
        last = plan.step if any(w.backup for w in plan.weights.values()) else self._monitor.step
        calls = [
            c for c in self._context.calls if c.model in plan.weights and first <= c.step <= last
        ]
        self._context.check_inputs()
        exact = [call for call in calls if call.updates == plan.weights[call.model].updates]
        manifest = self._describe(plan)
        manifest["weights_step"] = exact[0].step if exact else calls[-1].step + 1
        manifest["calls"] = [
            call.add_to(plan.stage, f"call{index}")
            | {"has_own_weights": call.updates == plan.weights[call.model].updates}
            for index, call in enumerate(calls)
        ]
        if all(call.inputs is None for call in calls if call.step == plan.step):
            self._monitor.ask_for_capture(CaptureReason.follow_up)
        copied = None
        if self._recorder.gpu >= 0:
            copied = torch.cuda.current_stream(self._recorder.gpu).record_event()
        self._writer.submit(
            PendingWrite(plan.reason, plan.only_joins, manifest, plan.stage, copied)
        )

    def _describe(self, plan: _PendingCapture) -> dict[str, Any]:
        *names, run = self._monitor.identity()
        keys = ("job_id", "node_id", "gpu_uuid", "pci_address")
        gpu = self._recorder.gpu
        prefixes = list(self._roots)
        return {
            "kind": "step",
            **{key: name.decode(errors="replace") for key, name in zip(keys, names, strict=True)},
            "run": f"{run:016x}",
            "rank": self._monitor.rank,
            "world_size": self._monitor.world_size,
            "members": self._members,
            "step": plan.step,
            "symptom": plan.symptom,
            "has_other_stages": self._has_other_stages or _C.traffic().messages != 0,
            "missing": plan.missing,
            "command": command.describe(),
            "checkpoint": self._checkpoints.last_before(plan.step),
            "device": "cuda" if gpu >= 0 else "cpu",
            "platform": environment.platform_of(torch.device(f"cuda:{gpu}" if gpu >= 0 else "cpu")),
            "models": [
                model | {"number": number, "prefix": prefixes[number]}
                for number, model in sorted(plan.models.items())
            ],
        }


def _spare_host_bytes() -> int:
    """This rank's share of half of what is free, on the host and in its container."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable"))
    groups = Path("/proc/self/cgroup").read_text().splitlines()
    own = Path("/sys/fs/cgroup", *(g[4:] for g in groups if g.startswith("0::/")))
    for group in (own, *own.parents):
        try:
            counts = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            used = int(counts["anon"]) + int(counts["shmem"])
            free = min(free, int((group / "memory.max").read_text()) - used)
        except (OSError, ValueError, KeyError):
            continue  # It sets no limit.
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return free // 2 // max(1, int(ranks) if ranks.isdigit() else torch.cuda.device_count())
