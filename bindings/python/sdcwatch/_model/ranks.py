"""Sets of ranks, from process groups and device meshes."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .._runtime.settings import in_job


@dataclass(frozen=True)
class Ranks:
    """A set of global ranks that includes this one. `members` is None for the whole job."""

    members: tuple[int, ...] | None
    # Process groups. A collective on each in turn reaches all the members.
    groups: tuple[Any, ...] = field(default=(), compare=False)

    @property
    def is_alone(self) -> bool:
        return self.members is not None and len(self.members) <= 1


ALONE = Ranks(())


def world() -> Ranks:
    return Ranks(None, (dist.group.WORLD,) if in_job() else ())


def of_group(group: Any) -> Ranks:
    members = None if group is None else _members(group)
    return ALONE if members is None else Ranks(tuple(sorted(members)), (group,))


def _members(group: Any) -> list[int] | None:
    """None for a group that torch.distributed did not make, as torchft's are. Such a group reaches
    beyond this job, so its members have no ranks here."""
    try:
        return dist.get_process_group_ranks(group) if in_job() else None
    except (KeyError, ValueError):
        return None


def of_grid(first: Any, *others: Any) -> Ranks:
    """The ranks spanned by process groups that are axes of one regular grid of ranks.

    If the groups form no such grid, it gives the first alone.
    """
    axes = [axis for group in (first, *others) if (axis := _members(group)) is not None]
    if len(axes) <= len(others):
        return of_group(first)
    me = dist.get_rank()
    members = {sum(place) - len(others) * me for place in itertools.product(*axes)}
    inside = min(members) >= 0 and max(members) < dist.get_world_size()
    if not inside or len(members) != math.prod(map(len, axes)):
        return of_group(first)
    return Ranks(tuple(sorted(members)), (first, *others))


def of_mesh(mesh: Any, dims: Iterable[int] | None = None) -> Ranks:
    """The ranks whose coordinates differ from this one's only in `dims`, by default in any."""
    free = list(range(mesh.ndim) if dims is None else dims)
    here = mesh.get_coordinate()
    if here is None or math.prod(mesh.size(dim) for dim in free) == 1:
        return ALONE
    ranks = mesh.mesh[tuple(slice(None) if dim in free else at for dim, at in enumerate(here))]
    return Ranks(tuple(sorted(ranks.flatten().tolist())), tuple(map(mesh.get_group, free)))
