"""The adapter for both of torch's FSDPs: `FullyShardedDataParallel` (1) and `fully_shard` (2)."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._C import TensorRef
from .._model.layout import FlatGradient, Layout, Rule, Weight
from .._model.ranks import of_grid, of_group
from .._torch import amp
from .._torch.internals import WRAPPER_KEYS
from .._torch.patching import Patch, is_instance
from .base import Framework, ShardedWeight, TensorRules
from .dtensor import MeshSurvey

_PACKAGE = "torch.distributed.fsdp"
FLAT_PARAMETER = "_flat_param"  # The attribute under which FSDP1 keeps a wrapper's joined weights.


class Fsdp(Framework):
    patches = (
        Patch(
            f"{_PACKAGE}.sharded_grad_scaler",
            "ShardedGradScaler.scale",
            amp.scale,
            amp.SCALE_UNKNOWN,
        ),
    )

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        """For FSDP1, where autograd gives all of a wrapper's gradients to one flat parameter."""
        if not _is_fsdp1(module):
            return None
        shards, replicas = module.process_group, getattr(module, "_inter_node_pg", None)
        peers = of_group(shards) if replicas is None else of_grid(shards, replicas)
        copies = peers if module.sharding_strategy.name == "NO_SHARD" else of_group(replicas)
        if (handle := module._handle) is not None:
            flat, source = handle.flat_param, TensorRef(handle, "flat_param")
            names = (_without_wrappers(prefix + name) for name in flat._fqns)
            padding = zip(flat._is_padding_mask, flat._numels_with_padding, strict=True)
            segments = [("" if is_padding else next(names), size) for is_padding, size in padding]
            gradient = FlatGradient(prefix + FLAT_PARAMETER, source, segments, peers)
            layout.flat_gradients.append(gradient)
        ignored = {id(parameter) for parameter in module._ignored_params}

        def rule(weight: Weight, parameter: nn.Parameter) -> Weight:
            if id(parameter) in ignored:
                return weight
            return replace(weight, gradient=None, peers=peers, copies=copies)

        return rule

    def tensor_rules(self, model: nn.Module, layout: Layout) -> TensorRules | None:
        """For FSDP2, where a module holds its shard and the gathered parameter by turns."""
        states = [state for module in model.modules() for state in _fsdp2_parameters(module)]
        if not states:
            return None
        meshes = MeshSurvey(model, layout)

        def rule(state: Any, weight: Weight, _parameter: nn.Parameter) -> Weight:
            mesh = state.mesh_info.mesh
            return replace(
                meshes.describe(weight, state.sharded_param, mesh.ndim),
                source=TensorRef(state, "sharded_param"),
                gradient=TensorRef(state, "_unsharded_param"),
                peers=meshes.ranks(mesh),
            )

        for state in states:
            place = state._module_info
            meshes.rules[id(place.module), place.param_name] = functools.partial(rule, state)
        return meshes.rules, lambda weight, _: weight  # FSDP was told to leave the others alone.

    def sharded_weights(self, module: Any) -> Iterator[ShardedWeight]:
        for state in _fsdp2_parameters(module):
            place, dtype = state._module_info, state.param_dtype or state.sharded_param.dtype
            nbytes = state._orig_size.numel() * dtype.itemsize
            is_whole = functools.partial(_is_unsharded, state)
            yield ShardedWeight(place.module, place.param_name, nbytes, is_whole)
        if _is_fsdp1(module) and (handle := vars(module).get("_handle")) is not None:
            flat = handle.flat_param
            for place, shape in zip(flat._param_infos, flat._shapes, strict=True):
                nbytes = shape.numel() * flat.element_size()
                is_whole = functools.partial(_is_in_forward, handle, shape)
                yield ShardedWeight(place.module, place.param_name, nbytes, is_whole)

    def release(self, modules: list[Any]) -> None:
        for module in filter(_is_fsdp2, modules):
            module.unshard()
            state = module._get_fsdp_state()
            state._pre_forward_hook_handle.remove()
            state._post_forward_hook_handle.remove()
        wrappers = list(filter(_is_fsdp1, modules))
        inner = {id(m) for wrapper in wrappers for m in wrapper.module.modules()}
        for wrapper in wrappers:
            if id(wrapper) not in inner:  # The context is kept, since it must never be left.
                vars(wrapper)["_summoned"] = wrapper.summon_full_params(wrapper, writeback=False)
                wrapper._summoned.__enter__()
            vars(wrapper)["forward"] = wrapper.module

    def casts(self, module: Any) -> dict[str, torch.dtype | None]:
        if not _is_fsdp1(module) and not _is_fsdp2(module):
            return {}
        policy = (
            module.mixed_precision if _is_fsdp1(module) else module._get_fsdp_state()._mp_policy
        )
        return {
            "inputs": policy.param_dtype if policy.cast_forward_inputs else None,
            "outputs": getattr(policy, "output_dtype", None),
        }


def _is_fsdp1(module: object) -> bool:
    return is_instance(module, _PACKAGE, "FullyShardedDataParallel")


def _is_fsdp2(module: object) -> bool:
    return is_instance(module, _PACKAGE, "FSDPModule")


def _fsdp2_parameters(module: Any) -> Iterator[Any]:
    """FSDP2's state for each parameter that `module` manages."""
    if _is_fsdp2(module):
        state = vars(module._get_fsdp_state())
        for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
            yield from group.fsdp_params if group else ()


def _is_unsharded(state: Any, _weight: Tensor) -> bool:
    return bool(state.sharded_state.name == "UNSHARDED")


def _is_in_forward(handle: Any, shape: Any, weight: Tensor) -> bool:
    return bool(handle._training_state.name == "FORWARD" and weight.shape == shape)


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_KEYS)
