"""Attaches the extension's sites to one model."""

import fnmatch
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from . import _C, _taps
from ._capture.capturer import Capturer
from ._dynamo import hidden
from ._layout import Layout, is_compiled, lay_out, unwrap
from ._log import Log
from ._optimizers import has_replicated_state, learning_rates
from ._ranks import Ranks
from ._runtime.settings import Settings

LOCAL_SGD = "the optimizer steps under no_sync, as in local SGD"


class WatchedModel:
    """It keeps neither the model nor any of its tensors alive."""

    def __init__(
        self,
        root: nn.Module,
        prefix: str,
        bare: Ranks,
        log: Log,
        settings: Settings,
        capturer: Capturer | None,
    ) -> None:
        assert log.recording is not None
        self.root = weakref.ref(root)
        self.prefix = prefix
        self.gradients = _C.Gradients()
        self.is_unsynced = False  # Whether DDP has left the last gradients unreduced.
        self._log = log
        self._recording = log.recording
        self._replicas: _C.Replicas | None = None
        self._main_grads: dict[int, _C.GradientSite] = {}

        layout = lay_out(root, bare, prefix)
        self._weights = [weight.source for weight in layout.weights]
        self.weight_names = {weight.name.removeprefix(prefix) for weight in layout.weights}
        self.weight_names.update(
            n.removeprefix(prefix) for f in layout.flat_gradients for n, _ in f.stretches if n
        )
        self._ddps = layout.ddps
        self._modules = layout.modules
        self.is_bare = layout.is_bare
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
            self._recording.record_setting(f"{self.prefix}learning rates", rates, self._closest)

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
                _taps.assign(module, _C.Layer(self._recording, next(known, name), None).tap())

    def stop_comparing(self, why: str) -> None:
        if self._replicas is not None:
            self._replicas = None
            self._log.note_gap(f"replicas are no longer compared: {why}")

    def record_main_grads(self, parameters: Iterable[Any]) -> None:
        known = (p for p in parameters if id(p) in self._main_grads)
        _C.GradientSite.record_all([(self._main_grads[id(p)], p.main_grad) for p in known])

    def _is_under_no_sync(self) -> bool:
        ddps = (reference() for reference in self._ddps)
        return any(ddp is not None and not ddp.require_backward_grad_sync for ddp in ddps)

    @hidden
    def _note_forward(self) -> None:
        if self._ddps and _C.in_training_forward():
            self.is_unsynced = self._is_under_no_sync()

    def _attach_gradients(self, layout: Layout) -> None:
        backward = _C.BackwardPass(self._recording)

        def site(stretches: list[tuple[str, int]], peers: Ranks) -> _C.GradientSite:
            return _C.GradientSite(backward, stretches, self._log.group_of(peers))

        for flat in layout.flat_gradients:
            self.gradients.add(flat.source, site(flat.stretches, flat.peers))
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
        self._replicas = _C.Replicas(self._recording, bytes_per_step)
        for w in copied:
            group = self._log.group_of(w.copies)
            self._replicas.add(w.source, w.name, group, w.rewritten, w.master, w.same_gradient)
        everyone = range(self._recording.world_size)
        closest = min((w.copies for w in copied), key=lambda ranks: len(ranks.members or everyone))
        self._closest = self._log.group_of(closest)

    def _tap(
        self, root: nn.Module, layout: Layout, wanted: bool | list[str], capturer: Capturer | None
    ) -> None:
        def site(name: str, module: str) -> _C.ActivationSite:
            return _C.ActivationSite(
                self._recording, name, self._log.group_of(layout.peers_of(module))
            )

        if isinstance(wanted, bool):
            names = layout.layers if wanted else []
        else:
            names = [n for n in layout.modules if any(fnmatch.fnmatchcase(n, p) for p in wanted)]
        for module in root.modules():
            _taps.assign(module, None)
        keeping: Callable[..., Any] = _taps.inner_tap
        if capturer is not None:
            keeping = _taps.context_tap(capturer, capturer.add(self.prefix, root, layout.together))
        # Wrappers cast and move the inputs, so those are best kept from inside them.
        keeps_outside = unwrap(root) is root or is_compiled(root)
        outer, inner = (keeping, _taps.inner_tap) if keeps_outside else (_taps.inner_tap, keeping)
        _taps.assign(unwrap(root), inner)
        for name in names:
            if name in layout.modules and (layer := layout.modules[name]()) is not None:
                _taps.assign(layer, _C.Layer(self._recording, name, site(name, name)).tap())
        output = site(f"{self.prefix}output", "")
        _taps.assign(
            root,
            _taps.model_tap(
                self._recording, output, self.gradients, wanted is True, outer, self._note_forward
            ),
        )
