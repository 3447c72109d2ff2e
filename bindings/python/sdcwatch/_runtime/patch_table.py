"""Follows the frameworks whose steps and gradients pass torch's hooks by."""

from collections.abc import Callable, Iterator
from typing import Any

from .. import _C
from .._frameworks import deepspeed, megatron
from .._torch.patching import Patches, imported, is_a
from .steps import StepTracker

_LAYER_WISE = ("megatron.core.optimizer.layer_wise_optimizer", "LayerWiseDistributedOptimizer")
_BUCKETS = ("megatron.core.distributed.param_and_grad_buffer", "_ParamAndGradBucketGroup")


def hook(patches: Patches, steps: StepTracker, before_reduction: Callable[[Any], None]) -> None:
    """`before_reduction(parameters)` is called when Megatron has completed their `main_grad`."""
    _hook_deepspeed(patches, steps)
    _hook_megatron(patches, steps, before_reduction)
    stage = imported("torch.distributed.pipelining.stage", "_PipelineStageBase")
    patches.wrap(stage, "backward_weight_one_chunk", _weights_backward)
    for kind in _family(stage):
        patches.wrap(kind, "_prepare_forward_infra", _infer_shapes)


def _infer_shapes(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A pipeline first runs each stage on memory that nothing has written, NaNs and all."""
    was_evaluating = _C.set_evaluating(True)
    try:
        return original(*args, **kwargs)
    finally:
        _C.set_evaluating(was_evaluating)


def _weights_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Zero-bubble pipelines get the weights' gradients from `torch.autograd.grad`."""
    _C.set_grad_accumulates(True)
    try:
        return original(*args, **kwargs)
    finally:
        _C.set_grad_accumulates(False)


def _hook_deepspeed(patches: Patches, steps: StepTracker) -> None:
    def take_step(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        return steps.run_framework_step(engine, original, engine, *args, **kwargs)

    def backward(original: Callable[..., Any], engine: Any, *args: Any, **kwargs: Any) -> Any:
        steps.note_scale(
            lambda: engine._get_optimizer_loss_scale() if engine.fp16_enabled() else None
        )
        # ZeRO 3 pads its reduce-scatters with torch.empty.
        steps.note_padding(lambda: engine.zero_optimization_stage() == 3)
        return original(engine, *args, **kwargs)

    patches.wrap(imported(*deepspeed.ENGINE), "_take_model_step", take_step)
    patches.wrap(imported(*deepspeed.ENGINE), "backward", backward)


def _hook_megatron(
    patches: Patches, steps: StepTracker, before_reduction: Callable[[Any], None]
) -> None:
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

    for kind in _family(imported(*megatron.OPTIMIZER)):
        patches.wrap(kind, "step", take_step)
        patches.wrap(kind, "get_loss_scale", get_loss_scale)
    patches.wrap(imported(*_BUCKETS), "start_grad_sync", start_grad_sync)


def _family(kind: Any) -> Iterator[type]:
    if kind is not None:
        yield kind
        for child in kind.__subclasses__():
            yield from _family(child)
