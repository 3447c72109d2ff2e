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
from .._runtime.settings import Settings, in_job
from .._torch import module_hooks
from .._torch.internals import process_group_named
from . import ranks as _ranks
from .optimizers import parameters_of
from .ranks import ALONE, Ranks
from .watched_model import LOCAL_SGD, WatchedModel
from .wrappers import unwrap

_MAX_MODELS = 256
_METRIC_ELEMENTS = 32  # A collective of fewer elements is taken to carry metrics, such as a loss.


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
        self._unresolved: list[WatchedModel] = []  # Their replicas are not yet known.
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

    def watch(self, root: nn.Module, unwrapped_ranks: Ranks | None = None) -> WatchedModel | None:
        """Watches `root`, in place of any watched models inside it. Returns it if there were none.

        `unwrapped_ranks` hold copies of the weights that no framework manages. If they are not
        given, `resolve_replicas` finds them.
        """
        inside = {id(module) for module in root.modules()}
        wrapped = [model for model in self._watched if id(model.root()) in inside]
        self._watched = [m for m in self._watched if m not in wrapped and m.root() is not None]
        prefix = wrapped[0].prefix if len(wrapped) == 1 else self._new_prefix(root)
        if prefix is None:
            return None
        assumed = _ranks.world() if self._given else ALONE
        model = WatchedModel(
            root,
            prefix,
            unwrapped_ranks or assumed,
            self._recorder,
            self._settings,
            self.capturer,
        )
        self._watched.append(model)
        if model.is_unwrapped and unwrapped_ranks is None:
            self._unresolved.append(model)
        return None if wrapped else model

    def resolve_replicas(self) -> None:
        """At a step's end, finds the replicas of new models that are under no wrapper."""
        while self._unresolved:
            model = self._unresolved.pop(0)
            root = model.root()
            if model in self._watched and root is not None:
                self.watch(root, self._replicas_of(root))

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

    def _replicas_of(self, root: nn.Module) -> Ranks:
        """The ranks that hold copies of an unwrapped model, judged by the sizes of the step's
        all-reduces: those that reduce about as many elements as it has carry its gradients."""
        traffic = _C.traffic()
        size = max(1, _trained_elements(root))
        others = [m.root() for m in self._watched if not m.is_unwrapped and m.is_distributed]
        in_wrappers = sum(map(_trained_elements, (other for other in others if other is not None)))
        if in_wrappers and size < _METRIC_ELEMENTS:  # A loss's all-reduce would look like its own.
            return ALONE
        # Hand-written tensor parallelism and DDP's buckets reduce within the backward pass too.
        groups = [name for name, count in traffic.all_reduced_after.items() if 2 * count >= size]
        for name, count in traffic.all_reduced_in_backward.items():
            own = count % in_wrappers if in_wrappers > size else count
            groups += [name] if own and own % size == 0 and count != in_wrappers else []
        if groups and in_job():
            return _ranks.of_group(process_group_named(groups[0]))
        # If the user named this model and the ranks exchanged nothing, they are meant to agree.
        assert self._recorder.monitor is not None
        is_shared = (
            bool(self._given)
            and traffic.moved < _METRIC_ELEMENTS
            and self._recorder.monitor.world_size > 1
        )
        return _ranks.world() if is_shared else ALONE

    def _new_prefix(self, root: nn.Module) -> str | None:
        """The first model's names stand alone. Others' start with their class and a number."""
        if self._names.total() == _MAX_MODELS:
            self._recorder.note_gap(f"only the first {_MAX_MODELS} models of a process are watched")
            return None
        kind = type(unwrap(root)).__name__ if self._names else ""
        self._names[kind] += 1
        return f"{kind}#{self._names[kind]}." if kind else ""


def _trained_elements(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
