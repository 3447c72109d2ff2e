"""The one open watcher of a process: it finds the models, opens the log and ends the steps."""

import atexit
import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from multiprocessing.util import Finalize
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn

from . import _C, _deepspeed, _megatron, _optimizers, _ranks, _taps
from ._imported import Patches
from ._layout import unwrap
from ._model import WatchedModel
from ._ranks import ALONE, Ranks
from ._settings import Settings, in_job
from ._steps import Steps

_MAX_MODELS = 256


class _Guard(contextlib.AbstractContextManager[None]):
    """Turns what goes wrong in a hook into a gap."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> bool:
        if isinstance(error, Exception):
            self._report(f"a hook has failed ({kind.__name__}: {error})")
        return isinstance(error, Exception)


class _Silence:
    """Notices a kind of hook that does not fire."""

    _PATIENCE = 3

    def __init__(self, complaint: str) -> None:
        self.complaint = complaint
        self._count = 0
        self._quiet_steps = 0

    def lasts(self, count: int) -> bool:
        """Called at each step's end, with how often the hooks have fired in all."""
        self._quiet_steps = self._quiet_steps + 1 if count == self._count else 0
        self._count = count
        return self._quiet_steps == self._PATIENCE

    @property
    def is_total(self) -> bool:
        return self._count == 0 and self._quiet_steps > 1


class Session:
    """The log opens at the first training call, when the device and the first step are known.

    Without `models`, it watches whatever the process trains.
    """

    current: ClassVar["Session | None"] = None

    def __init__(self, models: list[nn.Module], optimizers: list[Any], settings: Settings) -> None:
        self.is_automatic = not models
        self.recording: _C.Recording | None = None
        self.guard = _Guard(self._note_gap)
        self._settings = settings
        self._given = [weakref.ref(model) for model in models]
        self._follows_any = not optimizers
        self._models: list[WatchedModel] = []
        self._model_names: dict[str, int] = {}
        self._groups: dict[Ranks, _C.Group] = {}
        self._bare = _ranks.world() if in_job() or models else ALONE
        self._early_gaps: list[str] = []
        self._steps_ended = 0
        self._replayed = False
        self._compares_state = True
        self._silences = {
            "gradients": _Silence(
                "gradients are not recorded: their hooks never fire, as under compiled autograd"
            )
        }
        if settings.activations:
            self._silences["activations"] = _Silence(
                "activations are not recorded: their hooks never fire, since torch.compile has "
                "swallowed them or no module matches; compile the module and not a function "
                "around it, or set activations=False"
            )

        self._patches = Patches()
        self._steps = Steps(self, self._patches)
        Session.current = self
        try:
            for optimizer in optimizers:
                self.follow(optimizer)
            self._hook_frameworks()
            _C.hook_collectives()
            _hook_coalescing(self._patches)
            _taps.install(self._meet)
        except BaseException:
            self.detach()
            raise

    def follow(self, optimizer: Any) -> None:
        self._steps.follow(optimizer)

    def trains_watched_model(self, owner: Any) -> bool:
        """Whether to follow an optimizer, or a framework's engine, that nobody has named."""
        if self.is_automatic or (
            self._follows_any and not isinstance(owner, torch.optim.Optimizer)
        ):
            return True
        ours = {id(p) for model in self._given_models() for p in model.parameters()}
        return self._follows_any and any(
            id(p) in ours for g in owner.param_groups for p in g["params"]
        )

    def set_loss_scale(self, scale: float | torch.Tensor) -> None:
        if recording := self._start():
            if isinstance(scale, torch.Tensor):
                recording.set_loss_scale_tensor(scale)
            else:
                recording.set_loss_scale(scale)

    def record_loss(self, loss: torch.Tensor) -> None:
        if recording := self._start():
            recording.record_loss(loss)

    def record_reduced(self, parameters: list[Any]) -> tuple[torch.Tensor, torch.Tensor] | None:
        if not self._compares_state:
            return None
        return next(
            filter(None, (m.replicas.record_reduced(parameters) for m in self._models)), None
        )

    def before_update(self) -> None:
        with self.guard:
            for model in self._models:
                model.replicas.record_rewritten()

    def note_replay(self) -> None:
        self._replayed = True

    def sit_out_step(self) -> None:
        if self._compares_state and any(any(o.state.values()) for o in self._steps.optimizers):
            self._compares_state = False
            self._note_gap(
                "replicas are no longer compared: this rank sat out steps under Join, so its "
                "optimizer's state differs from its peers'"
            )
        if self.recording is not None:
            self.recording.end_step()

    def end_step(self, state_is_current: bool = True) -> None:
        recording = self._start()
        if recording is None:
            return
        try:
            if self._steps_ended == 0:
                self._settle_bare_models()
            if state_is_current and self._compares_state:
                self._record_state(recording)
            for model in self._models:
                model.gradients.attach()
            if not (self._replayed or not state_is_current):  # Graphs replay scans unseen.
                for kind, silence in self._silences.items():
                    if silence.lasts(getattr(recording, kind)):
                        self._note_gap(silence.complaint)
        finally:
            self._replayed = False
            self._steps_ended += 1
            recording.end_step()

    def close(self) -> None:
        if Session.current is not self:
            return
        if not self.is_automatic:
            with self.guard:
                self._open([])  # So that a job that never trained is not taken for unwatched.
        for silence in self._silences.values():
            if silence.is_total:
                self._note_gap(silence.complaint)
        self.detach()
        _C.record_collectives_into(None)
        if self.recording is not None:
            self.recording.close()
            os.environ.pop("_SDCWATCH_OWNER", None)

    def detach(self) -> None:
        Session.current = None
        _taps.remove()
        self._steps.close()
        self._patches.undo()
        self._models.clear()

    def _given_models(self) -> list[nn.Module]:
        return [model for reference in self._given if (model := reference()) is not None]

    def _hook_frameworks(self) -> None:
        _deepspeed.hook(self._patches, self._steps)
        _megatron.hook(self._patches, self._steps, self._before_reduction)

    def _before_reduction(self, parameters: Iterable[Any]) -> None:
        with self.guard:
            listed = list(parameters)
            for model in self._models:
                model.record_main_grads(listed)

    def _meet(self, module: nn.Module) -> None:
        """Modules are called from the outside in, so the first one met has all the wrappers."""
        if self._steps.capturing or torch.compiler.is_compiling():
            return
        _taps.assign(module, None)
        with self.guard:
            if (root := self._root_of(module)) is not None:
                self._watch(root)

    def _root_of(self, module: nn.Module) -> nn.Module | None:
        if isinstance(module, torch.fx.GraphModule) and self._models:
            return None  # A compiler's piece of a model.
        if self.is_automatic:
            is_worker = torch.utils.data.get_worker_info() is not None
            trains = any(p.requires_grad for p in module.parameters())
            return module if trains and not is_worker else None
        inside = {id(inner) for inner in module.modules()}
        for given in self._given_models():
            if id(given) in inside:
                return module
            if any(module is inner for inner in given.modules()):
                return given  # The job calls its parts, or its `forward`, directly.
        return None

    def _watch(self, root: nn.Module) -> None:
        if (recording := self._open([root])) is None:
            return
        self._hook_frameworks()
        inside = {id(module) for module in root.modules()}
        self._models = [model for model in self._models if model.root() is not None]
        wrapped = [model for model in self._models if id(model.root()) in inside]
        self._models = [model for model in self._models if model not in wrapped]
        prefix = wrapped[0].prefix if len(wrapped) == 1 else self._new_prefix(root)
        if prefix is not None:
            self._models.append(
                WatchedModel(root, prefix, self._bare, recording, self._group_of, self._settings)
            )

    def _new_prefix(self, root: nn.Module) -> str | None:
        """The first model's names stand alone. Others' start with their class and a number."""
        if sum(self._model_names.values()) == _MAX_MODELS:
            self._note_gap(f"only the first {_MAX_MODELS} models of a process are watched")
            return None
        kind = type(unwrap(root)).__name__ if self._model_names else ""
        number = self._model_names[kind] = self._model_names.get(kind, 0) + 1
        return f"{kind}#{number}." if kind else ""

    def _settle_bare_models(self) -> None:
        """Models under no wrapper are replicas where their gradients were all-reduced."""
        all_reduced, messages = _C.take_traffic()
        for model in [model for model in self._models if model.is_bare]:
            if (root := model.root()) is None or not in_job():
                continue
            size = sum(p.numel() for p in root.parameters() if p.requires_grad)
            names = [name for name, count in all_reduced.items() if 2 * count >= size]
            if names:
                busiest = max(names, key=all_reduced.__getitem__)
                self._bare = _ranks.of_group(dist.distributed_c10d._resolve_process_group(busiest))  # type: ignore[arg-type]
            elif messages or self.is_automatic:
                self._bare = ALONE
            self._watch(root)

    def _record_state(self, recording: _C.Recording) -> None:
        optimizers = list(self._steps.optimizers)
        states = [o.state for o in optimizers if _optimizers.has_replicated_state(o)]
        for model in self._models:
            if model.closest_copies is not None:
                model.replicas.record_lasting(states)
                rates = sorted({r for o in optimizers for r in _optimizers.learning_rates(o)})
                group = self._group_of(model.closest_copies)
                recording.record_setting(f"{model.prefix}learning rates", rates, group)

    def _group_of(self, ranks: Ranks) -> _C.Group:
        assert self.recording is not None
        if ranks not in self._groups:
            members = ranks.members
            if members is None or len(members) == self.recording.world_size:
                self._groups[ranks] = self.recording.world()
            else:
                members = members or (self.recording.rank,)
                name = f"{len(members)} ranks from {members[0]} to {members[-1]}"
                self._groups[ranks] = self.recording.group(name, members)
        return self._groups[ranks]

    def _start(self) -> _C.Recording | None:
        """For hooks that may fire although no module was seen, as around a compiled function."""
        if not self._models and not self._steps.capturing and self._steps_ended == 0:
            with self.guard:
                for model in self._given_models():
                    self._watch(model)
                self._open([])
        return self.recording

    def _open(self, roots: list[nn.Module]) -> _C.Recording | None:
        if self.recording is not None or Session.current is not self:
            return self.recording
        config = self._settings.config
        if in_job():
            config.rank, config.world_size = dist.get_rank(), dist.get_world_size()
            if self._steps_ended == 0 and self.is_automatic:
                self._bare = _ranks.world()
        if not self._settings.first_step_given:
            taken = [_optimizers.steps_taken(o) for o in self._steps.optimizers]
            taken += [int(r.global_steps) for r in roots if _deepspeed.is_engine(r)]  # type: ignore[arg-type]
            config.first_step = max(taken, default=0)
        try:
            self.recording = _C.Recording(config, _gpu_of(roots, self._steps.optimizers))
        except _C.Error as error:
            self.recording = _C.Recording(config, -1)
            self._note_gap(f"not watched: {error}")
            self.close()
            return None
        _C.record_collectives_into(self.recording)
        os.environ["_SDCWATCH_OWNER"] = str(os.getpid())
        Finalize(None, _close_current, exitpriority=0)  # Children of multiprocessing skip atexit.
        if self._settings.verify > 0:
            self._note_gap("verify is above 0, but this release recomputes nothing")
        for what in self._early_gaps:
            self.recording.note_unwatched(what)
        return self.recording

    def _note_gap(self, what: str) -> None:
        what = what.encode(errors="replace").decode()
        if self.recording is not None:
            self.recording.note_unwatched(what)
        elif not self._early_gaps:
            self._early_gaps.append(what)
            print(f"sdcwatch: warning: {what}", file=sys.stderr)


def _gpu_of(roots: list[nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """Offloaded weights are on the CPU, though the job computes on a GPU."""
    tensors = [p for root in roots for p in root.parameters()]
    tensors += [p for o in optimizers for group in o.param_groups for p in group["params"]]
    if (on_gpu := next((t for t in tensors if t.is_cuda), None)) is not None:
        return on_gpu.get_device()
    in_use = torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 0  # type: ignore[no-untyped-call]
    return torch.cuda.current_device() if in_use else -1


def _hook_coalescing(patches: Patches) -> None:
    """These two calls do not pass the dispatcher, and NCCL launches nothing between them."""

    def start(original: Callable[..., Any], /, *args: Any) -> None:
        original(*args)
        _C.start_coalescing()

    def end(original: Callable[..., Any], /, *args: Any) -> Any:
        try:
            work = original(*args)
        except BaseException:
            _C.end_coalescing(None, False)
            raise
        return _C.end_coalescing(work, True)

    if dist.is_available():
        patches.wrap(dist.ProcessGroup, "_start_coalescing", start)
        patches.wrap(dist.ProcessGroup, "_end_coalescing", end)


@atexit.register
def _close_current() -> None:
    if Session.current is not None:
        Session.current.close()


def _leave_to_parent() -> None:
    """A child that is forked before training starts may be a rank itself, and keeps the watcher."""
    if Session.current is not None and Session.current.recording is not None:
        _C.unhook_in_child()
        Session.current.detach()


os.register_at_fork(after_in_child=_leave_to_parent)
