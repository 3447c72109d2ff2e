"""The adapter for DeepSpeed's engine, with any stage of ZeRO."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .. import _C
from .._C import Saver
from .._model.layout import Layout, Rule, Weight
from .._model.ranks import ALONE, of_group
from .._torch.amp import SCALE_UNKNOWN
from .._torch.patching import Original, Patch, Session, argument, is_instance, lookup
from .._torch.savers import saver
from .base import Framework, ShardedWeight

_DECOUPLED = "deepspeed.runtime.checkpoint_engine.decoupled_checkpoint_engine"


def _step(session: Session, original: Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    return session.steps.run_framework_step(engine, original, engine, *args, **kwargs)


def _note_backward(session: Session, engine: Any) -> None:
    """Tells the session what the coming backward pass will be like."""
    session.note_loss_scale(
        lambda: engine._get_optimizer_loss_scale() if engine.fp16_enabled() else None
    )
    # ZeRO 3 pads its reduce-scatters with `torch.empty`.
    session.note_padding(lambda: engine.zero_optimization_stage() == 3)


def _forward(
    session: Session, original: Original, engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """A job may call `loss.backward()` itself, as all stages of a pipeline but the last do."""
    output = original(engine, *args, **kwargs)
    if _C.in_training_forward():
        _note_backward(session, engine)
    return output


def _take_loss(
    session: Session, original: Original, engine: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """For a job that has called its model past the engine."""
    _note_backward(session, engine)
    return original(engine, *args, **kwargs)


def _save(session: Session, original: Original, engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    path, tag = None, argument(args, kwargs, 1, "tag")
    with contextlib.suppress(TypeError, AttributeError):  # The call itself will say what is wrong.
        tag = f"global_step{engine.global_steps}" if tag is None else tag
        path = os.path.join(argument(args, kwargs, 0, "save_dir"), str(tag))
    with session.checkpoints.saving(Saver.deepspeed, path, is_shared=True) as save:
        writer = getattr(engine, "checkpoint_engine", None)
        if is_instance(writer, _DECOUPLED, "DecoupledCheckpointEngine"):
            session.checkpoints.defer(id(writer), save)
        return original(engine, *args, **kwargs)


def _commit(session: Session, original: Original, writer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A decoupled save is written by another process, and is whole once each rank has committed."""
    result = original(writer, *args, **kwargs)
    session.checkpoints.end(session.checkpoints.take_deferred(id(writer)), may_grow=True)
    return result


class DeepSpeed(Framework):
    patches = (
        Patch(
            "deepspeed",
            "DeepSpeedEngine._take_model_step",
            _step,
            "steps are miscounted",
        ),
        Patch("deepspeed", "DeepSpeedEngine.forward", _forward, SCALE_UNKNOWN),
        Patch("deepspeed", "DeepSpeedEngine.backward", _take_loss, SCALE_UNKNOWN),
        Patch(
            "deepspeed",
            "DeepSpeedEngine.scale",
            _take_loss,
            SCALE_UNKNOWN,
            # Releases without it allow no `loss.backward()` in fp16.
            condition=lambda: (
                lookup("deepspeed", "DeepSpeedEngine._backward_post_hook") is not None
            ),
        ),
    )
    bypassed_wrappers = (("deepspeed", "DeepSpeedEngine"),)  # A pipeline's engine is never called.
    savers = (
        saver("deepspeed", "DeepSpeedEngine.save_checkpoint", _save, "DeepSpeed"),
        saver(
            _DECOUPLED, "DecoupledCheckpointEngine.commit", _commit, "DeepSpeed's decoupled engine"
        ),
    )

    def is_wrapper(self, module: object) -> bool:
        return is_instance(module, "deepspeed", "DeepSpeedEngine")

    def module_rule(
        self, module: Any, prefix: str, layout: Layout, is_outermost: bool
    ) -> Rule | None:
        if not self.is_wrapper(module):
            return None
        ranks = of_group(module.seq_data_parallel_group)
        experts = module.expert_data_parallel_group or {}
        # The 1-bit optimizers let replicas drift apart between their exchanges.
        is_one_bit = "onebit" in type(module.basic_optimizer).__module__
        has_copies = module.zero_optimization_stage() != 3 and not is_one_bit
        # DeepSpeed's own optimizers keep flat master copies, which ZeRO shards.
        has_master = type(module.optimizer).__module__.startswith("deepspeed.runtime")

        def rule(weight: Weight, parameter: Any) -> Weight:
            is_expert = getattr(parameter, "allreduce", True) is False
            peers = of_group(experts.get(parameter.group_name)) if is_expert else ranks
            derived = has_master and parameter.requires_grad
            return replace(
                weight, peers=peers, copies=peers if has_copies else ALONE, derived=derived
            )

        return rule

    def sharded_weights(self, module: Any) -> Iterator[ShardedWeight]:
        for key, weight in module._parameters.items():
            if hasattr(weight, "ds_numel"):  # ZeRO 3 manages it.
                nbytes = weight.ds_numel * weight.element_size()
                yield ShardedWeight(module, key, nbytes, lambda w: w.ds_status.name == "AVAILABLE")

    def steps_taken(self, model: Any) -> int:
        return int(model.global_steps) if self.is_wrapper(model) else 0
