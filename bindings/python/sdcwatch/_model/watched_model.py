"""Attaches the extension's sites to one model."""

import fnmatch
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import _C
from .._capture.capturer import Capturer
from .._runtime.recorder import RankRecorder
from .._runtime.settings import Settings
from .._torch import module_hooks
from .._torch.dynamo import dynamo_skip_recursive
from .optimizers import has_replicated_state, learning_rates
from .ranks import Ranks
from .survey import Layout, is_compiled, lay_out, unwrap

LOCAL_SGD = "the optimizer steps under no_sync, as in local SGD"


class WatchedModel:
    """It keeps neither the model nor any of its tensors alive."""

    def __init__(
        self,
        root: nn.Module,
        prefix: str,
        unwrapped_ranks: Ranks,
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
        self._replicas: _C.Replicas | None = None
        self._main_grads: dict[int, _C.GradientSite] = {}

        layout = lay_out(root, unwrapped_ranks, prefix)
        self._weights = [weight.source for weight in layout.weights]
        self.weight_names = {weight.name.removeprefix(prefix) for weight in layout.weights}
        self.weight_names.update(
            n.removeprefix(prefix) for f in layout.flat_gradients for n, _ in f.segments if n
        )
        self._ddps = layout.ddps
        self._modules = layout.modules
        self.is_unwrapped = layout.is_unwrapped
        self.is_distributed = not layout.peers_of(prefix.rstrip(".")).is_alone
        self._attach_gradients(layout)
        if settings.replicas:
            self._list_replicas(layout, settings.state_bytes_per_step)
        self._tap(root, layout, settings.activations, capturer)

    def has_any(self, tensor_ids: set[int]) -> bool:
        weights = (source.get() for source in self._weights)
        return any(
            id(w) in tensor_ids or id(getattr(w, "main_param", None)) in tensor_ids for w in weights
        )

    def record_derived(self) -> None:
        if self._replicas is not None:
            self._replicas.record_derived()

    def record_persistent(self, optimizers: list[Optimizer]) -> None:
        if self._is_under_no_sync():
            self.stop_comparing(LOCAL_SGD)
        if self._replicas is not None:
            self._replicas.record_persistent(
                [o.state for o in optimizers if has_replicated_state(o)]
            )
            rates = sorted({rate for optimizer in optimizers for rate in learning_rates(optimizer)})
            self._monitor.record_setting(f"{self.prefix}learning rates", rates, self._closest)

    def record_reduced(self, parameters: list[Any]) -> tuple[Tensor, Tensor] | None:
        if self._replicas is None or self.is_unsynced:
            return None
        return self._replicas.record_reduced(parameters)

    def follow_part(self, module: nn.Module) -> None:
        """For a part that is checkpointed by itself, or whose activations are not recorded."""
        if (root := self.root()) is None:
            return
        for name, part in root.named_modules(prefix=self.prefix.rstrip(".")):
            if part is module:
                known = (known for known, named in self._modules.items() if named() is module)
                module_hooks.assign(module, _C.Layer(self._monitor, next(known, name), None).tap())

    def stop_comparing(self, why: str) -> None:
        if self._replicas is not None:
            self._replicas = None
            self._recorder.note_gap(f"replicas are no longer compared: {why}")

    def record_main_grads(self, parameters: Iterable[Any]) -> None:
        known = (p for p in parameters if id(p) in self._main_grads)
        _C.GradientSite.record_all([(self._main_grads[id(p)], p.main_grad) for p in known])

    def _is_under_no_sync(self) -> bool:
        ddps = (reference() for reference in self._ddps)
        return any(ddp is not None and not ddp.require_backward_grad_sync for ddp in ddps)

    @dynamo_skip_recursive
    def _note_forward(self) -> None:
        if self._ddps and _C.in_training_forward():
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
            elif hasattr(parameter := weight.source.get(), "main_grad"):
                self._main_grads[id(parameter)] = site([(weight.name, 0)], weight.peers)
        self.gradients.attach()

    def _list_replicas(self, layout: Layout, bytes_per_step: int | None) -> None:
        copied = [weight for weight in layout.weights if not weight.copies.is_alone]
        if not copied:
            return
        self._replicas = _C.Replicas(self._monitor, bytes_per_step)
        for w in copied:
            group = self._recorder.group_of(w.copies)
            self._replicas.add(w.source, w.name, group, w.derived, w.master, w.same_gradient)
        everyone = range(self._monitor.world_size)
        closest = min((w.copies for w in copied), key=lambda ranks: len(ranks.members or everyone))
        self._closest = self._recorder.group_of(closest)

    def _tap(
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
        keeping: Callable[..., Any] = module_hooks.inner_tap
        if capturer is not None:
            keeping = module_hooks.context_tap(
                capturer, capturer.add(self.prefix, root, layout.model_parallel)
            )
        # Wrappers cast and move the inputs, so those are best kept from inside them.
        keeps_outside = unwrap(root) is root or is_compiled(root)
        outer, inner = (
            (keeping, module_hooks.inner_tap)
            if keeps_outside
            else (module_hooks.inner_tap, keeping)
        )
        module_hooks.assign(unwrap(root), inner)
        for name in names:
            if name in layout.modules and (layer := layout.modules[name]()) is not None:
                module_hooks.assign(layer, _C.Layer(self._monitor, name, site(name, name)).tap())
        output = site(f"{self.prefix}output", "")
        module_hooks.assign(
            root,
            module_hooks.model_tap(
                self._monitor, output, self.gradients, wanted is True, outer, self._note_forward
            ),
        )
