"""Where Megatron-Core keeps what."""

import sys
from dataclasses import replace
from typing import Any

from .._model.layout import Rule, Weight
from .._model.ranks import Ranks, of_grid, of_group
from .._torch.patching import is_a

_MODULES = "megatron.core.transformer.module"
_DDP = ("megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel")
OPTIMIZER = ("megatron.core.optimizer.optimizer", "MegatronOptimizer")
_SPLIT = ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")


def is_wrapper(module: object) -> bool:
    return is_a(module, *_DDP) or is_a(module, _MODULES, "Float16Module")


def is_model(module: object) -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    is_ours = is_a(module, _MODULES, "MegatronModule")
    return is_a(module, *_DDP) or (is_ours and state is not None and state.is_initialized())


def is_optimizer(optimizer: object) -> bool:
    return is_a(optimizer, *OPTIMIZER)


def stage_input(model: Any) -> Any:
    """A later stage of a pipeline is given its input before it is called."""
    if not is_a(model, _MODULES, "MegatronModule"):
        return None
    holders = (model, *model.children())
    return next((t for h in holders if (t := vars(h).get("input_tensor")) is not None), None)


def model_parallel(model: Any) -> Ranks:
    state = sys.modules["megatron.core.parallel_state"]
    if not state.is_initialized():
        return of_group(model.tp_group)
    others = (
        state.get_context_parallel_group(check_initialized=False),
        state.get_expert_model_parallel_group(check_initialized=False),
    )
    return of_grid(state.get_tensor_model_parallel_group(), *(g for g in others if g is not None))


def rule(model: Any) -> Rule:
    if bucketed := is_a(model, *_DDP):
        data, tensor, experts = model.dp_cp_group, model.tp_group, model.expt_dp_group
    else:
        state = sys.modules["megatron.core.parallel_state"]
        data = state.get_data_parallel_group(with_context_parallel=True)
        tensor = state.get_tensor_model_parallel_group()
        experts = state.get_expert_data_parallel_group(check_initialized=False)
    distributed = bucketed and model.ddp_config.use_distributed_optimizer
    dense, everywhere, sparse = of_group(data), of_grid(data, tensor), of_group(experts)

    # Its own layers mark a weight as split only as they initialise it, which a job may skip.
    split = {id(getattr(m, "weight", None)) for m in model.modules() if type(m).__name__ in _SPLIT}

    def describe(weight: Weight, parameter: Any) -> Weight:
        is_expert = not getattr(parameter, "allreduce", True)
        peers = sparse if is_expert else dense
        is_split = (
            is_expert
            or id(parameter) in split
            or getattr(parameter, "tensor_model_parallel", False)
        )
        has_master = getattr(parameter, "main_param", None) is not None
        return replace(
            weight,
            # With fused accumulation autograd sees only a stand-in, so `main_grad` is read.
            gradient=None if bucketed else weight.gradient,
            peers=peers,
            copies=peers if is_split else everywhere,
            derived=parameter.requires_grad and (distributed or has_master),
            master="main_param" if has_master and not distributed else None,
        )

    return describe
