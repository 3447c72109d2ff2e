"""The line with which a job says what is watched, and what is not."""

import os
from collections.abc import Sequence

from .. import _C
from .._model.watched_model import WatchedModel


def describe(models: Sequence[WatchedModel], monitor: _C.TorchMonitor, config: _C.Config) -> str:
    """Call it after the first step, when the replicas are known."""
    weights = sum(model.weight_count for model in models)
    compared = sum(model.replica_count for model in models if model.replicas is not None)
    is_alone = monitor.world_size == 1
    watched, unwatched = [], []
    if config.verify != 0:
        watched.append("kernels")
    else:
        unwatched.append("kernels (verify=0)")
    if compared:
        watched.append("replicas")
    if compared < weights:
        why = "no replica" if config.replicas else "replicas=False"
        unwatched.append(
            f"{f'{weights - compared} of {weights} ' if compared else ''}weights at rest ({why})"
        )
    watched += ["NaN"] if is_alone else ["collectives", "gradients"]
    if is_alone:
        unwatched.append("gradients (no peer)")
    names = " and ".join(dict.fromkeys(model.class_name for model in models))
    ranks = "1 rank" if is_alone else f"{monitor.world_size} ranks"
    return (
        f"watching {names} on {ranks}: {', '.join(watched)}; "
        + (f"not {', '.join(unwatched)}; " if unwatched else "")
        + f"a proof {'stops the job' if config.stops else 'is logged'}; "
        + f"evidence in {os.fsdecode(config.evidence)}"
    )
