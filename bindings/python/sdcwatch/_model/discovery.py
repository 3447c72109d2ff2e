"""Finds the models that a process trains, as they are called."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _C
from .._capture.capturer import Capturer
from .._runtime.recorder import RankRecorder
from .._runtime.settings import Settings
from .._torch import module_hooks
from . import ranks as _ranks
from . import unwrapped
from .layout import Rule
from .optimizers import parameters_of
from .ranks import ALONE
from .watched_model import LOCAL_SGD, WatchedModel
from .wrappers import unwrap

_MAX_MODELS = 256
_MAX_LOOKS = 4


class ModelDiscovery:
    """The watched models of a session: those `given`, or with none given, all that are trained.

    A model is watched from its first call in training, when all its wrappers are in place.
    """

    def __init__(self, given: list[nn.Module], recorder: RankRecorder, settings: Settings) -> None:
        self._given = [weakref.ref(model) for model in given]
        self.capturer: Capturer | None = None
        self._recorder = recorder
        self._settings = settings
        self._watched: list[WatchedModel] = []
        # Their replicas are not yet known, after so many looks.
        self._unresolved: dict[WatchedModel, int] = {}
        self._ignored: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._stand_ins: weakref.WeakKeyDictionary[Optimizer, nn.Module] = (
            weakref.WeakKeyDictionary()
        )
        self._names: Counter[str] = Counter()

    def __iter__(self) -> Iterator[WatchedModel]:
        return iter(self._watched)

    def __len__(self) -> int:
        return len(self._watched)

    def clear(self) -> None:
        self.capturer = None
        self._watched.clear()
        self._unresolved.clear()

    def given(self) -> list[nn.Module]:
        return [model for reference in self._given if (model := reference()) is not None]

    def root_of(self, module: nn.Module, optimizers: Iterable[Optimizer]) -> nn.Module | None:
        """The model to watch, if any, for a module that is called for the first time.

        Modules are called from the outside in, so the first one has all the wrappers.
        """
        module_hooks.assign(module, None)
        if isinstance(module, torch.fx.GraphModule) and self._watched:
            return None  # A compiler's piece of a model.
        if self._given:
            inside = {id(inner) for inner in module.modules()}
            for given in self.given():
                if id(given) in inside:
                    return module
                if any(module is inner for inner in given.modules()):
                    return given  # The job calls its parts, or its `forward`, directly.
            return None
        weights = list(module.parameters())
        if not weights:
            return None
        if any(weight.requires_grad for weight in weights):
            return module
        # A GAN freezes each of its models by turns.
        if not set(map(id, weights)).isdisjoint(
            id(p) for o in optimizers for p in parameters_of(o)
        ):
            return module
        module_hooks.ignore(module)
        self._ignored.add(module)
        return None

    def recheck_frozen(self) -> None:
        """Has frozen modules looked at again, since the job may have begun to train them."""
        while self._ignored:
            module_hooks.stop_ignoring(self._ignored.pop())

    def trained_unseen(self) -> list[nn.Module]:
        """Given models that have gradients, but were called only inside a compiled function."""
        unseen = [given for given in self.given() if not module_hooks.is_known(given)]
        return [m for m in unseen if any(weight.grad is not None for weight in m.parameters())]

    def stop_comparing(self, why: str) -> None:
        """Ends the comparing of every model's replicas, with a gap that says why."""
        for model in self._watched:
            model.stop_comparing(why)

    def note_update(self, optimizer: Optimizer) -> None:
        """An update from unreduced gradients makes the replicas differ by design."""
        for model in self._watched:
            if model.is_unsynced and model.has_any(set(map(id, parameters_of(optimizer)))):
                model.stop_comparing(LOCAL_SGD)

    def stand_in_for(self, optimizer: Optimizer) -> nn.Module:
        """A module made of the optimizer's weights, for a model whose calls are never seen."""
        module = nn.Module()
        for index, weight in enumerate(parameters_of(optimizer)):
            module._parameters[f"parameter{index}"] = weight  # type: ignore[assignment]
        return self._stand_ins.setdefault(optimizer, module)

    def watch(self, root: nn.Module, unwrapped_rule: Rule | None = None) -> WatchedModel | None:
        """Watches `root`, in place of any watched models inside it. Returns it if there were none.

        `unwrapped_rule` says who has the weights that no framework manages. If it is not given,
        `resolve_replicas` finds that out.
        """
        self._drop_deleted()
        inside = {id(module) for module in root.modules()}
        wrapped = [model for model in self._watched if id(model.root()) in inside]
        self._watched = [model for model in self._watched if model not in wrapped]
        prefix = wrapped[0].prefix if len(wrapped) == 1 else self._new_prefix(root)
        if prefix is None:
            return None
        assert self._recorder.monitor is not None
        if self._recorder.monitor.world_size > 1:
            _C.follow_writes_for(self._recorder.monitor)
        rule = unwrapped_rule or unwrapped.shared_by(_ranks.world() if self._given else ALONE)
        model = WatchedModel(root, prefix, rule, self._recorder, self._settings, self.capturer)
        self._watched.append(model)
        if model.is_unwrapped and unwrapped_rule is None:
            unwrapped.follow(root)
            self._unresolved[model] = 0
        return None if wrapped else model

    def resolve_replicas(self) -> None:
        """At a step's end, finds the replicas of the models that are under no wrapper.

        Ranks may first train alone, as in DiLoCo, so a step with an all-reduce earns another look.
        """
        self._drop_deleted()
        for model, looks in list(self._unresolved.items()):
            root = model.root()
            if model not in self._watched or root is None or looks == _MAX_LOOKS:
                del self._unresolved[model]
            elif looks == 0 or unwrapped.carrier(root) is not None:
                self._resolve(model, root, looks)
        if not self._unresolved and not any(model.replicas for model in self._watched):
            _C.follow_writes_for(None)

    def has_weight(self, key: str) -> bool:
        """Whether a key of a state dict names a watched weight, under any wrappers."""
        parts = [part for part in key.split(".") if not part.startswith("_")]
        ends = {".".join(parts[first:]) for first in range(len(parts))}
        return any(not ends.isdisjoint(model.weight_names) for model in self._watched)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        """Whether the optimizer trains a distributed model, or where there is none, any model.

        A side model that one rank trains by itself must not shift that rank's steps.
        """
        main = [model for model in self._watched if model.is_distributed] or self._watched
        held = set(map(id, parameters_of(optimizer)))
        return any(model.has_any(held) for model in main)

    def _resolve(self, model: WatchedModel, root: nn.Module, looks: int) -> None:
        assert self._recorder.monitor is not None
        del self._unresolved[model]
        # A wrapped model's all-reduces say nothing of one beside it.
        may_presume = not any(m.is_distributed and not m.is_unwrapped for m in self._watched)
        is_reduced = unwrapped.is_reduced(root)
        is_named = bool(self._given) and self._recorder.monitor.world_size > 1
        if looks == 0 and is_named and unwrapped.is_silent():  # Then they are meant to agree.
            self.watch(root, unwrapped.shared_by(_ranks.world()))
            return
        if looks == 0 or is_reduced or (may_presume and model.replicas is None):
            self.watch(root, unwrapped.learn(root, may_presume))
            model = self._watched[-1]
        if not is_reduced:
            self._unresolved[model] = looks + 1

    def _drop_deleted(self) -> None:
        for model in [model for model in self._watched if model.root() is None]:
            self._watched.remove(model)
            if model.replicas is not None:
                model.replicas.retire_all()

    def _new_prefix(self, root: nn.Module) -> str | None:
        """The first model's names stand alone. Others' start with their class and a number."""
        if self._names.total() == _MAX_MODELS:
            self._recorder.note_gap(f"only the first {_MAX_MODELS} models of a process are watched")
            return None
        kind = type(unwrap(root)).__name__ if self._names else ""
        self._names[kind] += 1
        return f"{kind}#{self._names[kind]}." if kind else ""
