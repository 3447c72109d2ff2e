"""The adapter for Megatron-Core. Megatron-FSDP has one of its own."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._model.layout import Layout, Rule, Weight
from .._model.ranks import Ranks, of_grid, of_group
from .._torch.amp import SCALE_UNKNOWN
from .._torch.patching import Original, Patch, Session, is_instance, lookup
from .base import Framework
from .megatron_savers import SAVERS

_MODULES = "megatron.core.transformer.module"
_DISTRIBUTED = "megatron.core.distributed"
_OPTIMIZERS = "megatron.core.optimizer"
_PARALLEL_STATE = "megatron.core.parallel_state"
_RNG_TRACKER = ("megatron.core.tensor_parallel.random", "_CUDA_RNG_STATE_TRACKER")
# The base of its wrappers for data parallelism: its own DDP, and those around either FSDP.
_DATA_PARALLEL = (_DISTRIBUTED, "data_parallel_base._BaseDataParallel")
# The marks of a weight whose gradient Megatron reduces over the tensor-parallel group.
_REDUCED_OVER_TENSOR_RANKS = (
    "sequence_parallel",
    "average_gradients_across_tp_domain",
    "sum_gradients_across_tp_domain",
)


def _step(session: Session, original: Original, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    with session.recorder.errors_as_gaps:
        for part in (owner, *vars(owner).get("chained_optimizers", ())):
            if is_instance(part, _OPTIMIZERS, "layer_wise_optimizer.LayerWiseDistributedOptimizer"):
                _note_layer_wise(session, part)
    return session.steps.run_framework_step(owner, original, owner, *args, **kwargs)


def _note_layer_wise(session: Session, optimizer: Any) -> None:
    """The layer-wise optimizer, as for Muon, updates each weight on one rank and then gathers it.

    The weights are replicas still. But only in newer releases does the model's wrapper say that
    they are gathered, which `module_rule` must know.
    """
    session.steps.nested.update(getattr(o, "optimizer", o) for o in optimizer.chained_optimizers)
    if not getattr(getattr(optimizer, "ddp_config", None), "use_distributed_optimizer", False):
        why = "the layer-wise optimizer updates each master copy on one rank"
        session.models.stop_comparing(why)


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
        session.record_main_grads(lambda: _await_gradients(group))
    return original(group, *args, **kwargs)


def _await_gradients(group: Any) -> list[Any]:
    """The buckets' parameters, once this stream is ordered after the graphs that write their
    `main_grad` from another. `start_grad_sync` waits for the same events before it reads them."""
    parameters = [parameter for bucket in group.buckets for parameter in bucket.params_list]
    events = (getattr(p, "_cudagraph_wgrad_ready_event", None) for p in parameters)
    for event in {id(event): event for event in events if event is not None}.values():
        torch.cuda.current_stream().wait_event(event)
    return parameters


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
    savers = SAVERS
    # To overlap the experts' all-to-alls, `combined_1f1b` calls the layers' parts one by one.
    bypassed_wrappers = (_DATA_PARALLEL,)
    primers = (("megatron", "_init_optimizer_states_with_dummy_values"), ("megatron", "dummy_step"))

    def is_wrapper(self, module: object) -> bool:
        return is_instance(module, *_DATA_PARALLEL) or is_instance(
            module, _MODULES, "Float16Module"
        )

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        if not is_outermost:
            return None
        state: Any = sys.modules.get(_PARALLEL_STATE)
        if is_bucketed := is_instance(module, _DISTRIBUTED, "DistributedDataParallel"):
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
        whole = set(map(id, _whole_on_tensor_ranks(module)))

        def rule(weight: Weight, parameter: Any) -> Weight:
            is_expert = not getattr(parameter, "allreduce", True)
            # A rank that has no share of this weight's master copy has the mark all the same.
            is_gathered = shards_optimizer or getattr(parameter, "main_param_sharded", False)
            has_master = getattr(parameter, "main_param", None) is not None
            peers = sparse if is_expert else dense
            return replace(
                weight,
                # With fused accumulation autograd sees only a dummy, so `main_grad` is read.
                gradient=None if is_bucketed else weight.gradient,
                peers=peers,
                copies=everywhere if id(parameter) in whole and not is_expert else peers,
                derived=parameter.requires_grad and (is_gathered or has_master),
                master="main_param" if has_master and not is_gathered else None,
            )

        return rule

    def inner_optimizers(self, optimizer: Any) -> list[Any] | None:
        if not is_instance(optimizer, _OPTIMIZERS, "MegatronOptimizer"):
            return None
        return list(vars(optimizer).get("chained_optimizers", ()))


def _whole_on_tensor_ranks(module: nn.Module, is_per_head: bool = False) -> Iterator[nn.Parameter]:
    """The weights of which all tensor-parallel ranks are known to hold the same bytes.

    The lack of the mark `tensor_model_parallel` does not show that. Attention sinks are split
    without it, and so are a job's own layers, and any layer whose initialisation the job skips.
    `is_per_head` is for a norm that each rank applies to its own heads.
    """
    kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
    # "Norm" is also in the names of layers that fuse one with a split product.
    is_norm = "Norm" in kinds and "Linear" not in kinds and not is_per_head
    for key, parameter in module.named_parameters(recurse=False):
        is_whole = (
            any(getattr(parameter, mark, False) for mark in _REDUCED_OVER_TENSOR_RANKS)
            or is_norm
            or key.startswith("layer_norm_")
            or type(module) is nn.Embedding
            or (key == "bias" and "RowParallelLinear" in kinds)
        )
        if is_whole and not getattr(parameter, "tensor_model_parallel", False):
            yield parameter
    is_mixer = type(module).__module__.startswith("megatron.core.ssm.")
    for key, child in module.named_children():
        if key != "experts":  # They have tensor-parallel groups of their own.
            yield from _whole_on_tensor_ranks(child, is_mixer and key.endswith("norm"))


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
