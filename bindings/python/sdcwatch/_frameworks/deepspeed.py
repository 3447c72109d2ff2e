"""Where DeepSpeed keeps what."""

from dataclasses import replace
from typing import Any

from .._model.layout import Rule, Weight
from .._model.ranks import ALONE, of_group
from .._torch.patching import is_a

ENGINE = ("deepspeed.runtime.engine", "DeepSpeedEngine")


def is_engine(module: object) -> bool:
    return is_a(module, *ENGINE)


def steps_taken(module: Any) -> int:
    return int(module.global_steps) if is_engine(module) else 0


def rule(engine: Any) -> Rule:
    ranks = of_group(engine.seq_data_parallel_group)
    experts = engine.expert_data_parallel_group or {}
    partitioned = engine.zero_optimization_stage() == 3
    # Its own optimizers keep flat master copies, which ZeRO shards.
    derived = type(engine.optimizer).__module__.startswith("deepspeed.runtime")

    def describe(weight: Weight, parameter: Any) -> Weight:
        is_expert = getattr(parameter, "allreduce", True) is False
        peers = of_group(experts.get(parameter.group_name)) if is_expert else ranks
        # The 1-bit optimizers let replicas part between exchanges.
        apart = partitioned or "onebit" in type(engine.basic_optimizer).__module__
        return replace(
            weight,
            peers=peers,
            copies=ALONE if apart else peers,
            derived=derived and parameter.requires_grad,
        )

    return describe
