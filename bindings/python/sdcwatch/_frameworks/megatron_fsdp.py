"""The adapter for both versions of Megatron-FSDP, within Megatron-Core or as a package by itself.

In both, a module holds two tensors by turns for each weight: the *whole* one that it computes with,
and the *shard*, a DTensor that the optimizer updates. The whole one may have no memory behind it.
"""

import functools
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from .._C import TensorRef
from .._model.layout import Layout, Rule
from .._model.ranks import of_mesh
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.patching import Original, Patch, Session, argument, is_instance
from .base import Framework, ShardedWeight, TensorRules

_PACKAGES = ("megatron.core.distributed.fsdp.src.megatron_fsdp", "megatron_fsdp")


def _reduce_gradients(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Here each `main_grad` holds this rank's own gradient, not yet reduced."""
    session.record_main_grads(lambda: _with_gradients(argument(args, kwargs, 1, "params")))
    return original(*args, **kwargs)


def _start_grad_sync(
    session: Session, original: Original, fsdp: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Without overlap, this reduces all gradients at once."""
    session.record_main_grads(
        lambda: (
            [] if fsdp.ddp_config.overlap_grad_reduce else _with_gradients(fsdp.raw_param.values())
        )
    )
    return original(fsdp, *args, **kwargs)


def _with_gradients(parameters: Iterable[Any]) -> list[Any]:
    return [p for p in parameters if getattr(p, "main_grad", None) is not None]


class _Shards:
    """Gives version 1's shards by name, for a `TensorRef`. It keeps none of them alive."""

    _of_wrapper: weakref.WeakKeyDictionary[nn.Module, "_Shards"] = weakref.WeakKeyDictionary()

    def __init__(self, fsdp: Any) -> None:
        self._buffer = weakref.ref(fsdp.param_and_grad_buffer)
        named = fsdp.param_and_grad_buffer.optimizer_named_parameters
        self._indices = {name: index for index, (name, _) in enumerate(named)}
        self.by_name = self

    @classmethod
    def reference(cls, fsdp: Any, name: str) -> TensorRef:
        if fsdp not in cls._of_wrapper:
            cls._of_wrapper[fsdp] = cls(fsdp)
        return TensorRef(cls._of_wrapper[fsdp], "by_name", name)

    @dynamo_skip_recursive
    def __getitem__(self, name: str) -> Tensor | None:
        buffer = self._buffer()
        return None if buffer is None else buffer.optimizer_named_parameters[self._indices[name]][1]


class MegatronFsdp(Framework):
    patches = tuple(
        Patch(package, path, wrapper, "gradients are not recorded")
        for package in _PACKAGES
        for path, wrapper in (
            ("param_and_grad_buffer.GradReducePipeline.reduce_gradients", _reduce_gradients),
            ("MegatronFSDP.start_grad_sync", _start_grad_sync),
        )
    )
    bypassed_wrappers = tuple((package, "MegatronFSDP") for package in _PACKAGES)
    primers = (("megatron", "fully_shard_optimizer"), ("megatron", "init_optimizer_state"))

    def is_wrapper(self, module: object) -> bool:
        return any(is_instance(module, package, "MegatronFSDP") for package in _PACKAGES)

    def tensor_rules(self, model: nn.Module, layout: Layout) -> TensorRules | None:
        rules: dict[int, Rule] = {}  # By the id of either tensor.
        for module in model.modules():
            if self.is_wrapper(module):
                rules |= _version_1_rules(module, layout)
            for state in _version_2_parameters(module):
                # Version 2 has no fused accumulation, so autograd sees every gradient.
                source, gradient = TensorRef(state, "sharded"), TensorRef(state, "unsharded")
                rule = _rule(state.sharded, None, layout, source=source, gradient=gradient)
                rules[id(state.sharded)] = rules[id(state.unsharded)] = rule
        if not rules:
            return None
        layout.has_padding = True
        placed = {(id(m), key): rules[id(p)] for m, key, p in _places(model) if id(p) in rules}
        return placed, lambda weight, _: weight

    def sharded_weights(self, module: Any) -> Iterator[ShardedWeight]:
        wholes: dict[int, Any] = {}  # By the id of either tensor.
        if self.is_wrapper(module):
            for _, shard in module.param_and_grad_buffer.optimizer_named_parameters:
                wholes[id(shard)] = wholes[id(shard.orig_param)] = shard.orig_param
            is_whole = _is_gathered
        else:
            for state in _version_2_parameters(module):
                wholes[id(state.sharded)] = wholes[id(state.unsharded)] = state.unsharded
            is_whole = _is_in_forward
        for owner, key, parameter in _places(module) if wholes else ():
            if (whole := wholes.get(id(parameter))) is not None:
                nbytes = whole.numel() * whole.element_size()
                yield ShardedWeight(owner, key, nbytes, functools.partial(is_whole, module, whole))


def _version_1_rules(fsdp: Any, layout: Layout) -> dict[int, Rule]:
    rules: dict[int, Rule] = {}
    for name, shard in fsdp.param_and_grad_buffer.optimizer_named_parameters:
        rules[id(shard)] = rules[id(shard.orig_param)] = _rule(
            shard,
            fsdp.dist_index.tp_dim,
            layout,
            source=_Shards.reference(fsdp, name),
            # With fused accumulation autograd sees only a dummy, so `main_grad` is read.
            gradient=None,
            summed_in=TensorRef(fsdp, "raw_param", name),
        )
    return rules


def _rule(shard: Any, tensor_dim: str | None, layout: Layout, **fields: Any) -> Rule:
    """`Replicate()` counts only along the data-parallel dimensions. Along the tensor-parallel one,
    Megatron-FSDP gives it to any weight that has no mark, also to some that are split."""
    mesh = shard.device_mesh
    names = mesh.mesh_dim_names or ("",) * mesh.ndim
    data = [dim for dim, name in enumerate(names) if name != tensor_dim]
    split = of_mesh(mesh, (dim for dim in range(mesh.ndim) if dim not in data))
    layout.model_parallel = max(layout.model_parallel, split, key=lambda r: len(r.members or ()))
    peers = of_mesh(mesh, data)
    copies = of_mesh(mesh, (dim for dim in data if shard.placements[dim].is_replicate()))
    return lambda weight, _: replace(weight, peers=peers, copies=copies, **fields)


def _version_2_parameters(module: Any) -> Iterator[Any]:
    """Version 2's state for each parameter that `module` manages."""
    if any(is_instance(module, p, "experimental.module.FsdpModule") for p in _PACKAGES):
        for group in module._parameter_groups:
            yield from getattr(group, "fsdp_parameters", ())


def _places(model: nn.Module) -> Iterator[tuple[nn.Module, str, Any]]:
    return ((m, key, p) for m in model.modules() for key, p in m._parameters.items())


def _is_gathered(fsdp: Any, whole: Tensor, weight: Tensor) -> bool:
    if weight is not whole or fsdp.data_parallel_sharding_strategy == "no_shard":
        return weight is whole
    gathers = fsdp.all_gather_pipeline
    key = gathers.get_bucket_key(fsdp.param_and_grad_buffer.param_to_param_group[whole], False)
    return bool(gathers.bucket_status[key].name == "READY_TO_USE")


def _is_in_forward(fsdp: Any, whole: Tensor, weight: Tensor) -> bool:
    return weight is whole and fsdp.phase.name == "FORWARD"
