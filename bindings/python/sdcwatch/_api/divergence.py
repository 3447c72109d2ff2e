"""Measures how far replicated weights have drifted apart."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .. import _C
from .._frameworks.dtensor import is_dtensor
from .._model import ranks as _ranks
from .._model.ranks import Ranks
from .._model.survey import survey
from .._model.unwrapped import shared_by
from .._runtime.settings import in_job

_CHUNK_ELEMENTS = 1 << 22


@torch.no_grad()
def replica_divergence(model: nn.Module) -> dict[str, float]:
    """The exact L2 distance of each replicated parameter from its first rank's copy.

    It gives the largest over the replicas, which all get the same answer. Copies with the same bits
    are 0 apart, and those that differ in a NaN or Inf infinitely far. Parameters with no replica
    are left out. Unlike watching, this is a collective that every rank must call, and it waits.
    """
    if not in_job():
        return {}
    by_ranks: dict[Ranks, dict[str, Tensor]] = {}
    for weight in survey(model, shared_by(_ranks.world())).weights:
        if not weight.copies.is_alone and dist.get_world_size() > 1:
            tensor = weight.source.get()
            local = (tensor.to_local() if is_dtensor(tensor) else tensor).detach()
            by_ranks.setdefault(weight.copies, {})[weight.name] = local

    distances: dict[str, float] = {}
    with _unrecorded():
        for ranks, tensors in by_ranks.items():
            device = _device_for(ranks.groups[0])
            mine = torch.stack([_distance(t, ranks, device) for t in tensors.values()])
            for group in ranks.groups:
                dist.all_reduce(mine, dist.ReduceOp.MAX, group)
            distances.update(zip(tensors, mine.tolist(), strict=True))
    return distances


@contextmanager
def _unrecorded() -> Iterator[None]:
    """Keeps these collectives out of the evidence of an open watcher."""
    _C.pause_collectives(True)
    try:
        yield
    finally:
        _C.pause_collectives(False)


def _device_for(group: Any) -> torch.device:
    if "nccl" in dist.get_backend_config(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _distance(tensor: Tensor, ranks: Ranks, device: torch.device) -> Tensor:
    """This rank's distance from the first rank's copy, a chunk at a time to bound the memory."""
    total = torch.zeros((), dtype=torch.float64, device=device)
    values = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    for chunk in values.flatten().split(_CHUNK_ELEMENTS) if values.numel() else ():
        mine = chunk.to(device).contiguous()
        first = mine.clone()
        for group in ranks.groups:
            dist.broadcast(first.view(torch.uint8), group=group, group_src=0)
        width = mine.element_size()
        same = (mine.view(torch.uint8) == first.view(torch.uint8)).view(-1, width).all(1)
        apart = (mine.double() - first.double()).masked_fill(same, 0)
        total = torch.hypot(total, apart.nan_to_num(math.inf, math.inf, math.inf).norm())
    return total
