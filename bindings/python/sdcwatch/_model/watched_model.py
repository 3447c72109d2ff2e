"""Attaches the extension's recording sites to one model: gradients, replicas and activations."""

import fnmatch
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _C
from .._capture.capturer import Capturer
from .._runtime.recorder import RankRecorder
from .._runtime.settings import Settings
from .._torch import module_hooks
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.internals import WRAPPER_KEYS
from .layout import Layout, Rule
from .optimizers import states_of
from .ranks import Ranks
from .survey import survey
from .wrappers import is_compiled, unwrap

LOCAL_SGD = "the optimizer steps under no_sync, as in local SGD"


class WatchedModel:
    """One model under watch, whose sites' names start with `prefix`. It keeps neither the model
    nor any of its tensors alive."""

    def __init__(
        self,
        root: nn.Module,
        prefix: str,
        unwrapped_rule: Rule,
        recorder: RankRecorder,
        settings: Settings,
        capturer: Capturer | None,
    ) -> None:
        assert recorder.monitor is not None
        self.root = weakref.ref(root)
        self.prefix = prefix
        self.gradients = _C.Gradients()
        self.is_unsynced = False  # Whether DDP has left the last gradients unreduced.
        self._recorder = recorder
        self._monitor = recorder.monitor
        self.replicas: _C.Replicas | None = None
        self._main_grads: dict[int, _C.GradientSite] = {}

        layout = survey(root, unwrapped_rule, prefix)
        self.class_name = type(unwrap(root)).__name__
        self.weight_count = len(layout.weights)
        self.replica_count = sum(not weight.copies.is_alone for weight in layout.weights)
        self._weights = [weight.source for weight in layout.weights]
        self.weight_names = {weight.name.removeprefix(prefix) for weight in layout.weights}
        self.weight_names.update(
            n.removeprefix(prefix) for f in layout.flat_gradients for n, _ in f.segments if n
        )
        # PEFT leaves the adapter's name, which comes last but one, out of what it saves.
        long_names = [name.split(".") for name in self.weight_names if name.count(".") >= 3]
        self.weight_names.update(".".join([*parts[:-2], parts[-1]]) for parts in long_names)
        self._flat_weights = [flat.source for flat in layout.flat_gradients]
        self._no_sync_checks = layout.no_sync_checks
        self._modules = layout.modules
        self.is_unwrapped = layout.is_unwrapped
        self.is_distributed = not layout.peers_of(prefix.rstrip(".")).is_alone
        if layout.has_padding:
            self._monitor.expect_padding()
        self._attach_gradients(layout)
        if settings.replicas:
            self._list_replicas(layout, settings.state_bytes_per_step)
        self._assign_hooks(root, layout, settings.activations, capturer)

    def has_any(self, tensor_ids: set[int]) -> bool:
        """Whether any of these is a weight of the model, or a weight's master copy."""
        weights = (source.get() for source in self._weights)
        return any(
            id(w) in tensor_ids or id(getattr(w, "main_param", None)) in tensor_ids for w in weights
        )

    def weights(self) -> list[Tensor]:
        """What this rank holds of the weights. ZeRO 3 keeps its shards in `ds_tensor`."""
        found = (source.get() for source in (*self._weights, *self._flat_weights))
        shards = (getattr(weight, "ds_tensor", weight) for weight in found)
        return [shard for shard in shards if isinstance(shard, Tensor)]

    def record_derived(self, optimizers: list[Optimizer]) -> None:
        """Before an update, records the replicated weights that the update will overwrite."""
        if self.replicas is not None:
            self.replicas.record_derived(states_of(optimizers))

    def record_persistent(self, optimizers: list[Optimizer]) -> None:
        """After an update, records the other replicated weights, and the optimizers' state."""
        if self._is_under_no_sync():
            self.stop_comparing(LOCAL_SGD)
        if self.replicas is not None:
            self.replicas.record_persistent(states_of(optimizers))

    def record_reduced(self, parameters: list[Any]) -> tuple[Tensor, Tensor] | None:
        """Records the reduced gradients as replicas, and returns their scans, or else None."""
        if self.replicas is None or self.is_unsynced:
            return None
        return self.replicas.record_reduced(parameters)

    def watch_recomputed(self, module: nn.Module) -> None:
        """Hooks a part that activation checkpointing reruns, so that its two runs are compared."""
        if (root := self.root()) is None:
            return
        for name, part in root.named_modules(prefix=self.prefix.rstrip(".")):
            if part is module:
                known = (known for known, named in self._modules.items() if named() is module)
                plain = ".".join(key for key in name.split(".") if key not in WRAPPER_KEYS)
                module_hooks.assign(module, _C.Layer(self._monitor, next(known, plain), None).tap())

    def stop_comparing(self, why: str) -> None:
        if self.replicas is not None:
            self.replicas = None
            self._recorder.note_gap(f"replicas are no longer compared: {why}")

    def record_main_grads(self, parameters: Iterable[Any]) -> None:
        known = (p for p in parameters if id(p) in self._main_grads)
        _C.GradientSite.record_all([(self._main_grads[id(p)], p.main_grad) for p in known])

    def _is_under_no_sync(self) -> bool:
        return any(check() for check in self._no_sync_checks)

    @dynamo_skip_recursive
    def _before_forward(self) -> None:
        if self._no_sync_checks and _C.in_training_forward():
            self.is_unsynced = self._is_under_no_sync()

    def _attach_gradients(self, layout: Layout) -> None:
        backward = _C.BackwardPass(self._monitor)

        def site(segments: list[tuple[str, int]], peers: Ranks) -> _C.GradientSite:
            return _C.GradientSite(backward, segments, self._recorder.group_of(peers))

        for flat in layout.flat_gradients:
            self.gradients.add(flat.source, site(flat.segments, flat.peers))
        for weight in layout.weights:
            if weight.gradient is not None:
                self.gradients.add(weight.gradient, site([(weight.name, 0)], weight.peers))
            elif weight.summed_in is not None:
                self._main_grads[id(weight.summed_in.get())] = site(
                    [(weight.name, 0)], weight.peers
                )
            elif hasattr(parameter := weight.source.get(), "main_grad"):
                self._main_grads[id(parameter)] = site([(weight.name, 0)], weight.peers)
        self.gradients.attach()

    def _list_replicas(self, layout: Layout, bytes_per_step: int | None) -> None:
        copied = [weight for weight in layout.weights if not weight.copies.is_alone]
        if not copied:
            return
        self.replicas = _C.Replicas(self._monitor, self.prefix, bytes_per_step)
        for w in copied:
            group = self._recorder.group_of(w.copies)
            isolated = w.peers == w.copies and not w.derived
            sharing = _C.Sharing(group, w.derived, w.master, w.same_gradient, isolated, w.presumed)
            self.replicas.add(w.source, w.name, sharing)

    def _assign_hooks(
        self, root: nn.Module, layout: Layout, wanted: bool | list[str], capturer: Capturer | None
    ) -> None:
        def site(name: str, module: str) -> _C.ActivationSite:
            return _C.ActivationSite(
                self._monitor, name, self._recorder.group_of(layout.peers_of(module))
            )

        if isinstance(wanted, bool):
            names = layout.layers if wanted else []
        else:
            names = [n for n in layout.modules if any(fnmatch.fnmatchcase(n, p) for p in wanted)]
        for module in root.modules():
            module_hooks.assign(module, None)
        capturing = module_hooks.mode_hook
        if capturer is not None:
            capturing = module_hooks.context_hook(
                capturer, capturer.add(self.prefix, root, layout.model_parallel)
            )
        # Wrappers cast and move the inputs, so a capture takes them from inside, where it can.
        captures_outside = unwrap(root) is root or is_compiled(root)
        outer, inner = (
            (capturing, module_hooks.mode_hook)
            if captures_outside
            else (module_hooks.mode_hook, capturing)
        )
        module_hooks.assign(unwrap(root), inner)
        for name in names:
            if name in layout.modules and (layer := layout.modules[name]()) is not None:
                module_hooks.assign(layer, _C.Layer(self._monitor, name, site(name, name)).tap())
        output = site(f"{self.prefix}output", "")
        module_hooks.assign(
            root,
            module_hooks.model_hook(
                self._monitor, output, self.gradients, wanted is True, outer, self._before_forward
            ),
        )
