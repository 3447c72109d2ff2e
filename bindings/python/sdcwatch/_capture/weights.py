"""Copies a model's weights as it computes with them: whole, even where FSDP or ZeRO shards them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._model.survey import fsdp2_parameters, unwrap, walk
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.patching import is_a
from . import casts
from .tensor_file import CaptureError
from .values import TensorStage

# Gives the tensor while it is whole, and else None.
_Getter = Callable[[], Tensor | None]


def named_weights(root: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Each one's name, and its owner and attribute. Tied weights come once for each name."""
    for name, module in walk(root):
        for key, parameter in module._parameters.items():
            if parameter is not None and key != "_flat_param":
                yield f"{name}.{key}".lstrip("."), module, key


def named_buffers(root: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    for name, module in walk(root):
        yield from ((f"{name}.{key}".lstrip("."), module, key) for key in module._buffers)


class WeightCopier:
    """Those of one model, on their way to a shelf."""

    def __init__(self, root: nn.Module, stage: TensorStage, key: str, updates: int) -> None:
        self.updates = updates
        self.backup: _C.WeightBackup | None = None  # It has them as they were before an update.
        self._root = root
        self._stage = stage
        self._key = key
        self._forms: dict[str, Any] = {}
        self._hooks: list[Any] = []
        self._plain: dict[str, Tensor] = {}
        self._sharded: dict[str, tuple[_Getter, int]] = {}  # With the whole's bytes.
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
        return plain + sum(nbytes for _, nbytes in self._sharded.values())

    def await_gathering(self, guard: Any) -> None:
        """Before a forward pass. The hooks come after the framework's own, which gather."""

        @dynamo_skip_recursive
        def look(names: list[str], _module: nn.Module, _arguments: Any) -> None:
            if not is_dynamo_compiling():
                with guard:
                    for name in names:
                        self._take_if_whole(name)

        for prefix, module in walk(self._root) if self._sharded else ():
            inside = [name for name in self._sharded if name.startswith(f"{prefix}.".lstrip("."))]
            if inside:
                hook = functools.partial(look, inside)
                self._hooks.append(module.register_forward_pre_hook(hook))

    def stop_waiting(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def take(self) -> dict[str, Any]:
        """The model's part of a manifest. A sharded weight that no call has used is absent."""
        self.stop_waiting()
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
            self._forms[name]["main_grad"] = str(main_grad.dtype).removeprefix("torch.")

    def _take_if_whole(self, name: str) -> None:
        if name not in self._forms and (weight := self._sharded[name][0]()) is not None:
            self._add(name, weight)

    def _survey(self) -> None:
        names = {id(module): name for name, module in walk(self._root)}

        def add(owner: nn.Module, key: str, nbytes: int, is_whole: Callable[[Any], bool]) -> None:
            def get() -> Tensor | None:
                weight = getattr(owner, key, None)
                is_there = weight is not None and _C.is_readable(_C.local_part(weight))
                return weight if is_there and is_whole(weight) else None

            self._sharded[f"{names[id(owner)]}.{key}".lstrip(".")] = get, nbytes

        seen: set[int] = set()
        for module in self._root.modules():
            for managed in fsdp2_parameters(module):
                place, shard = managed._module_info, managed.sharded_param
                seen.add(id(getattr(place.module, place.param_name)))
                nbytes = managed._orig_size.numel() * (managed.param_dtype or shard.dtype).itemsize
                add(place.module, place.param_name, nbytes, functools.partial(_is_whole, managed))
            is_fsdp1 = is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")
            if (handle := vars(module).get("_handle") if is_fsdp1 else None) is not None:
                flat = handle.flat_param
                for place, shape in zip(flat._param_infos, flat._shapes, strict=True):
                    seen.add(id(getattr(place.module, place.param_name, None)))
                    nbytes = shape.numel() * flat.element_size()
                    is_whole = functools.partial(_is_in_use, handle, shape)
                    add(place.module, place.param_name, nbytes, is_whole)
        for name, owner, key in named_weights(self._root):
            weight: Any = owner._parameters[key]
            if id(weight) in seen:
                continue
            seen.add(id(weight))
            if hasattr(weight, "ds_numel"):
                add(owner, key, weight.ds_numel * weight.element_size(), _is_available)
            else:
                self._plain[name] = weight


def _is_whole(managed: Any, _weight: Tensor) -> bool:
    return bool(managed.sharded_state.name == "UNSHARDED")


def _is_in_use(handle: Any, shape: Any, weight: Tensor) -> bool:
    return bool(handle._training_state.name == "FORWARD" and weight.shape == shape)


def _is_available(weight: Any) -> bool:
    return bool(weight.ds_status.name == "AVAILABLE")
