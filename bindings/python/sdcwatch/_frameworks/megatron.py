"""The adapter for Megatron-Core."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._C import Saver
from .._model.layout import Layout, Rule, Weight
from .._model.ranks import Ranks, of_grid, of_group
from .._torch.amp import SCALE_UNKNOWN
from .._torch.patching import Original, Patch, Session, argument, is_instance, lookup
from .._torch.savers import saver
from .base import Framework

_ASYNC = "megatron.core.dist_checkpointing.strategies.filesystem_async"
_MODULES = "megatron.core.transformer.module"
_DISTRIBUTED = "megatron.core.distributed"
_OPTIMIZERS = "megatron.core.optimizer"
_PARALLEL_STATE = "megatron.core.parallel_state"
_RNG_TRACKER = ("megatron.core.tensor_parallel.random", "_CUDA_RNG_STATE_TRACKER")
_SPLIT_LAYERS = ("ColumnParallelLinear", "RowParallelLinear", "VocabParallelEmbedding")


def _step(session: Session, original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_instance(owner, _OPTIMIZERS, "layer_wise_optimizer.LayerWiseDistributedOptimizer"):
        why = "the layer-wise optimizer updates each master copy on one rank"
        session.models.stop_comparing(why)
    return session.steps.run_framework_step(owner, original, owner, *args, **kwargs)


def _get_loss_scale(
    session: Session, original: Original, optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """`scale_loss` calls this. Jobs bind that method early, so a patch of it would be missed."""
    scale = original(optimizer, *args, **kwargs)
    session.note_loss_scale(lambda: scale if optimizer.config.fp16 else None)
    return scale


def _start_grad_sync(
    session: Session, original: Original, group: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Here each `main_grad` of the buckets holds this rank's own sum, not yet reduced."""
    if getattr(group, "grad_reduce_handle", None) is None:  # Otherwise the reduction has begun.
        session.record_main_grads(lambda: [p for b in group.buckets for p in b.params_list])
    return original(group, *args, **kwargs)


def _save_common(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Every rank calls this first in a save. Another process may finish the writing, so the save
    is logged as ended at once, and the judge looks for Megatron's own marker file."""
    folder = argument(args, kwargs, 2, "checkpoint_dir")
    with session.checkpoints.saving(Saver.megatron, folder, is_shared=True):
        return original(*args, **kwargs)


def _prepare_writing(
    session: Session, original: Original, writer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """An async save of Megatron-FSDP uses this writer alone. Rank 0 will complete the folder."""
    checkpoints, folder = session.checkpoints, getattr(writer, "checkpoint_dir", None)
    with checkpoints.saving(Saver.torch_distributed, folder, is_shared=True) as save:
        if getattr(session.recorder.monitor, "rank", None) == 0:
            checkpoints.defer(id(writer), save)
        return original(writer, *args, **kwargs)


def _finish_writing(
    session: Session, original: Original, writer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    result = original(writer, *args, **kwargs)
    if (save := session.checkpoints.take_deferred(id(writer))) is not None:
        session.checkpoints.end(save)
    else:
        session.checkpoints.restamp(Saver.megatron, getattr(writer, "checkpoint_dir", None))
    return result


class Megatron(Framework):
    patches = (
        Patch(
            _OPTIMIZERS,
            "MegatronOptimizer.step",
            _step,
            "steps are miscounted",
            with_overrides=True,
        ),
        Patch(
            _OPTIMIZERS,
            "MegatronOptimizer.get_loss_scale",
            _get_loss_scale,
            SCALE_UNKNOWN,
            with_overrides=True,
        ),
        Patch(
            _DISTRIBUTED,
            "param_and_grad_buffer._ParamAndGradBucketGroup.start_grad_sync",
            _start_grad_sync,
            "gradients are not recorded",
        ),
    )
    savers = (
        saver(
            "megatron.core.dist_checkpointing",
            "strategies.common.TorchCommonSaveStrategy.save_common",
            _save_common,
            "Megatron",
        ),
        saver(
            _ASYNC, "FileSystemWriterAsync.prepare_write_data", _prepare_writing, "Megatron-FSDP"
        ),
        saver(_ASYNC, "FileSystemWriterAsync.finish", _finish_writing, "Megatron-FSDP"),
    )

    def is_wrapper(self, module: object) -> bool:
        return _is_ddp(module) or is_instance(module, _MODULES, "Float16Module")

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        if not is_outermost:
            return None
        state: Any = sys.modules.get(_PARALLEL_STATE)
        if is_bucketed := _is_ddp(module):
            data, tensor, experts = module.dp_cp_group, module.tp_group, module.expt_dp_group
        elif is_instance(module, _MODULES, "MegatronModule") and state and state.is_initialized():
            data = state.get_data_parallel_group(with_context_parallel=True)
            tensor = state.get_tensor_model_parallel_group()
            experts = state.get_expert_data_parallel_group(check_initialized=False)
        else:
            return None
        layout.model_parallel = (
            _model_parallel(state) if state.is_initialized() else of_group(tensor)
        )
        shards_optimizer = is_bucketed and module.ddp_config.use_distributed_optimizer
        dense, everywhere, sparse = of_group(data), of_grid(data, tensor), of_group(experts)
        # These layers mark a weight as split only as they initialise it, which a job may skip.
        layers = (layer for layer in module.modules() if type(layer).__name__ in _SPLIT_LAYERS)
        split = {id(getattr(layer, "weight", None)) for layer in layers}

        def rule(weight: Weight, parameter: Any) -> Weight:
            is_expert = not getattr(parameter, "allreduce", True)
            is_split = id(parameter) in split or getattr(parameter, "tensor_model_parallel", False)
            has_master = getattr(parameter, "main_param", None) is not None
            peers = sparse if is_expert else dense
            return replace(
                weight,
                # With fused accumulation autograd sees only a dummy, so `main_grad` is read.
                gradient=None if is_bucketed else weight.gradient,
                peers=peers,
                copies=peers if is_expert or is_split else everywhere,
                derived=parameter.requires_grad and (shards_optimizer or has_master),
                master="main_param" if has_master and not shards_optimizer else None,
            )

        return rule

    def inner_optimizers(self, optimizer: Any) -> list[Any] | None:
        if not is_instance(optimizer, _OPTIMIZERS, "MegatronOptimizer"):
            return None
        return list(vars(optimizer).get("chained_optimizers", ()))


def _is_ddp(module: object) -> bool:
    return is_instance(module, _DISTRIBUTED, "DistributedDataParallel")


def _model_parallel(state: Any) -> Ranks:
    others = (
        state.get_context_parallel_group(check_initialized=False),
        state.get_expert_model_parallel_group(check_initialized=False),
    )
    return of_grid(state.get_tensor_model_parallel_group(), *(g for g in others if g is not None))


# The capture format has fields for two inputs of Megatron's models that are not arguments. They
# are read in every call of a model, so the capturer calls these functions directly.


def stage_input(model: Any) -> Any:
    """The input that a later stage of a pipeline is given before it is called, or None."""
    if not is_instance(model, _MODULES, "MegatronModule"):
        return None
    holders = (model, *model.children())
    return next((t for h in holders if (t := vars(h).get("input_tensor")) is not None), None)


def add_generator_states(states: dict[str, Tensor]) -> None:
    """Adds the states of the random generators that Megatron keeps for its parallel regions."""
    if (tracker := lookup(*_RNG_TRACKER)) is not None:
        for name, state in tracker.get_states().items():
            states[f"megatron.{name}"] = state if isinstance(state, Tensor) else state.get_state()


def set_generator_states(states: Mapping[str, Tensor]) -> None:
    if (tracker := lookup(*_RNG_TRACKER)) is not None:
        known = tracker.get_states()
        for key, state in states.items():
            if isinstance(known.get(name := key.removeprefix("megatron.")), torch.Generator):
                known[name].set_state(state.clone())
            elif name != key:
                known[name] = state.clone()
        tracker.set_states(known)
