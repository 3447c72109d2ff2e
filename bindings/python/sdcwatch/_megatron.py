"""Where Megatron-Core keeps what, and when it steps."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ._imported import Patches, imported, is_a
from ._ranks import of_grid, of_group
from ._weight import Rule, Weight

if TYPE_CHECKING:
    from ._steps import Steps

_MODULES = "megatron.core.transformer.module"
_DDP = ("megatron.core.distributed.distributed_data_parallel", "DistributedDataParallel")
_OPTIMIZER = ("megatron.core.optimizer.optimizer", "MegatronOptimizer")
_SPLIT = ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")
_LAYER_WISE = ("megatron.core.optimizer.layer_wise_optimizer", "LayerWiseDistributedOptimizer")
_BUCKETS = ("megatron.core.distributed.param_and_grad_buffer", "_ParamAndGradBucketGroup")


def is_wrapper(module: object) -> bool:
    return is_a(module, *_DDP) or is_a(module, _MODULES, "Float16Module")


def is_model(module: object) -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    is_ours = is_a(module, _MODULES, "MegatronModule")
    return is_a(module, *_DDP) or (is_ours and state is not None and state.is_initialized())


def is_optimizer(optimizer: object) -> bool:
    return is_a(optimizer, *_OPTIMIZER)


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
            # With fused accumulation autograd sees only a stand-in, so `hook` reads `main_grad`.
            gradient=None if bucketed else weight.gradient,
            peers=peers,
            copies=peers if is_split else everywhere,
            rewritten=parameter.requires_grad and (distributed or has_master),
            master="main_param" if has_master and not distributed else None,
        )

    return describe


def hook(patches: Patches, steps: "Steps", before_reduction: Callable[[Any], None]) -> None:
    """`before_reduction(parameters)` is called when their `main_grad` is complete."""

    def take_step(original: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if is_a(optimizer, *_LAYER_WISE):
            steps.stop_comparing("the layer-wise optimizer updates each master copy on one rank")
        return steps.run_framework_step(optimizer, original, optimizer, *args, **kwargs)

    def get_loss_scale(original: Callable[..., Any], optimizer: Any) -> Any:
        # `scale_loss` asks for it. That method itself is bound early, and so past any patch.
        scale = original(optimizer)
        steps.note_scale(lambda: scale if optimizer.config.fp16 else None)
        return scale

    def start_grad_sync(
        original: Callable[..., Any], buckets: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if getattr(buckets, "grad_reduce_handle", None) is None:  # Else it has started already.
            before_reduction(p for bucket in buckets.buckets for p in bucket.params_list)
        return original(buckets, *args, **kwargs)

    for kind in _family(imported(*_OPTIMIZER)):
        patches.wrap(kind, "step", take_step)
        patches.wrap(kind, "get_loss_scale", get_loss_scale)
    patches.wrap(imported(*_BUCKETS), "start_grad_sync", start_grad_sync)


def _family(kind: Any) -> Iterator[type]:
    if kind is not None:
        yield kind
        for child in kind.__subclasses__():
            yield from _family(child)
