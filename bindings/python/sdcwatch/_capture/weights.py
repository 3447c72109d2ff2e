"""Copies a model's weights as it computes with them: whole, even where FSDP or ZeRO shards them."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._frameworks import FRAMEWORKS
from .._frameworks.base import ShardedWeight
from .._frameworks.fsdp import FLAT_PARAMETER
from .._model.wrappers import unwrap, walk
from .._runtime.recorder import ErrorsAsGaps
from .._torch.dynamo import dynamo_skip_recursive
from . import casts
from .tensor_file import CaptureError
from .values import TensorStage, dtype_name


def named_weights(root: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each weight's name, module and attribute. Tied weights come once for each name."""
    for name, module in walk(root):
        for key, parameter in module._parameters.items():
            if parameter is not None and key != FLAT_PARAMETER:
                yield f"{name}.{key}".lstrip("."), module, key


def named_buffers(root: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for name, module in walk(root):
        yield from ((f"{name}.{key}".lstrip("."), module, key) for key in module._buffers)


class WeightCopier:
    """Copies one model's weights to a `TensorStage`, as they are after `updates` updates."""

    def __init__(self, root: nn.Module, stage: TensorStage, key: str, updates: int) -> None:
        self.updates = updates
        self.backup: _C.WeightBackup | None = None  # Where to copy from, if they have changed.
        self._root = root
        self._stage = stage
        self._key = key
        self._forms: dict[str, Any] = {}
        self._hooks: list[Any] = []
        self._plain: dict[str, Tensor] = {}
        self._sharded: dict[str, ShardedWeight] = {}
        self._survey()

    @property
    def is_sharded(self) -> bool:
        return bool(self._sharded)

    @property
    def unsharded(self) -> list[Tensor]:
        return [_C.local_part(weight) for weight in self._plain.values()]

    @property
    def nbytes(self) -> int:
        plain = sum(weight.nbytes for weight in self.unsharded)
        return plain + sum(weight.nbytes for weight in self._sharded.values())

    def copy_when_gathered(self, errors_as_gaps: ErrorsAsGaps) -> None:
        """Has the coming forward pass copy each sharded weight while it is whole.

        These hooks run after the framework's own, which gather the weights.
        """

        @dynamo_skip_recursive
        def copy_whole(names: list[str], _module: nn.Module, _arguments: Any) -> None:
            if not is_dynamo_compiling():
                with errors_as_gaps:
                    for name in names:
                        self._take_if_whole(name)

        for prefix, module in walk(self._root) if self._sharded else ():
            inside = [name for name in self._sharded if name.startswith(f"{prefix}.".lstrip("."))]
            if inside:
                hook = functools.partial(copy_whole, inside)
                self._hooks.append(module.register_forward_pre_hook(hook))

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def take(self) -> dict[str, Any]:
        """Copies the plain weights and the buffers, and returns the model's part of a manifest.

        A sharded weight that no call has used is listed as `unused`.
        """
        self.remove_hooks()
        if self._sharded and not self._forms:
            raise CaptureError("they are sharded, and no gathering of them was seen")
        for name, weight in self._plain.items():
            self._add(name, weight)
        buffers = {
            name: self._stage.add(f"{self._key}.{name}", buffer)
            for name, module, key in named_buffers(self._root)
            if (buffer := module._buffers[key]) is not None and _C.is_readable(buffer)
        }
        return {
            "class": type(unwrap(self._root)).__name__,
            "weights": self._forms,
            "unused": [name for name in self._sharded if name not in self._forms],
            "buffers": buffers,
            "evaluating": [name for name, module in walk(self._root) if not module.training],
            "casts": casts.survey(self._root),
        }

    def _add(self, name: str, weight: Tensor) -> None:
        saved = None
        if (
            self.backup is not None
            and (saved := self.backup.copy_of(_C.local_part(weight))) is None
        ):
            raise CaptureError(f"{name} has moved since the GPU saved it")
        self._forms[name] = self._stage.add(f"{self._key}.{name}", weight, saved=saved)
        if isinstance(main_grad := getattr(weight, "main_grad", None), Tensor):
            self._forms[name]["main_grad"] = dtype_name(main_grad.dtype)

    def _take_if_whole(self, name: str) -> None:
        module, attribute, _, is_whole = self._sharded[name]
        weight = None if name in self._forms else getattr(module, attribute, None)
        if weight is not None and _C.is_readable(_C.local_part(weight)) and is_whole(weight):
            self._add(name, weight)

    def _survey(self) -> None:
        """Sorts the model's weights into sharded and plain ones. Tied weights are listed once."""
        names = {id(module): name for name, module in walk(self._root)}
        seen: set[int] = set()
        for module, framework in itertools.product(self._root.modules(), FRAMEWORKS):
            for sharded in framework.sharded_weights(module):
                weight = getattr(sharded.module, sharded.attribute, None)
                if weight is None or id(weight) not in seen:
                    name = f"{names[id(sharded.module)]}.{sharded.attribute}".lstrip(".")
                    self._sharded[name] = sharded
                seen.add(id(weight))
        for name, owner, key in named_weights(self._root):
            if (weight := owner._parameters[key]) is not None and id(weight) not in seen:
                seen.add(id(weight))
                self._plain[name] = weight
