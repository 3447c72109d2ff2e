"""Attaches the extension's sites to one model."""

import fnmatch
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from . import _C, _taps
from ._layout import Layout, lay_out
from ._ranks import Ranks
from ._settings import Settings


class WatchedModel:
    """It keeps neither the model nor any of its tensors alive."""

    def __init__(
        self,
        root: nn.Module,
        prefix: str,
        bare: Ranks,
        recording: _C.Recording,
        group_of: Callable[[Ranks], _C.Group],
        settings: Settings,
    ) -> None:
        self.root = weakref.ref(root)
        self.prefix = prefix
        self.gradients = _C.Gradients()
        self.replicas = _C.Replicas(recording, settings.state_bytes_per_step)
        self.closest_copies: Ranks | None = None
        self._main_grads: dict[int, _C.GradientSite] = {}
        self._recording = recording
        self._group_of = group_of

        layout = lay_out(root, bare, prefix)
        self.is_bare = layout.is_bare
        self._attach_gradients(layout)
        if settings.replicas:
            self._list_replicas(layout)
        self._tap(root, layout, settings.activations)

    def record_main_grads(self, parameters: Iterable[Any]) -> None:
        for parameter in parameters:
            if site := self._main_grads.get(id(parameter)):
                site.record(parameter.main_grad)

    def _attach_gradients(self, layout: Layout) -> None:
        def site(stretches: list[tuple[str, int]], peers: Ranks) -> _C.GradientSite:
            return _C.GradientSite(self._recording, stretches, self._group_of(peers))

        for flat in layout.flat_gradients:
            self.gradients.add(flat.source, site(flat.stretches, flat.peers))
        for weight in layout.weights:
            if weight.gradient is not None:
                self.gradients.add(weight.gradient, site([(weight.name, 0)], weight.peers))
            elif hasattr(parameter := weight.source.get(), "main_grad"):
                self._main_grads[id(parameter)] = site([(weight.name, 0)], weight.peers)
        self.gradients.attach()

    def _list_replicas(self, layout: Layout) -> None:
        copied = [weight for weight in layout.weights if not weight.copies.is_alone]
        for w in copied:
            group = self._group_of(w.copies)
            self.replicas.add(w.source, w.name, group, w.rewritten, w.master, w.same_gradient)
        everyone = self._recording.world_size
        sizes = {w.copies: len(w.copies.members or range(everyone)) for w in copied}
        self.closest_copies = min(sizes, key=sizes.__getitem__, default=None)

    def _tap(self, root: nn.Module, layout: Layout, wanted: bool | list[str]) -> None:
        def site(name: str, module: str) -> _C.ActivationSite:
            return _C.ActivationSite(self._recording, name, self._group_of(layout.peers_of(module)))

        if isinstance(wanted, bool):
            names = layout.layers if wanted else []
        else:
            names = [n for n in layout.modules if any(fnmatch.fnmatchcase(n, p) for p in wanted)]
        for module in root.modules():
            _taps.assign(module, None)
        for name in names:
            if name in layout.modules and (layer := layout.modules[name]()) is not None:
                _taps.assign(layer, _taps.layer_tap(site(name, name)))
        output = site(f"{self.prefix}output", "")
        _taps.assign(root, _taps.model_tap(self._recording, output, self.gradients, wanted is True))
