"""Gives a replay the rank and world size of the job, although most of the job is not there."""

import inspect
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist


def init_fake_world(rank: int, world_size: int, present: list[int], store: Path) -> None:
    """Initialises torch.distributed for this process alone, by patching it for good.

    A group whose ranks are all `present` talks over gloo, which sums on the host and in one order.
    Any other group gets torch's fake backend, which moves no data.
    """
    if not dist.is_available():
        return
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  It registers the backend.

    create = dist.distributed_c10d._new_process_group_helper

    def create_on_this_host(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(create).bind(*args, **kwargs)
        ranks = call.arguments["global_ranks_in_group"] or range(world_size)
        is_whole = len(ranks) > 1 and set(ranks) <= set(present)
        call.arguments["backend"] = dist.Backend("gloo" if is_whole else "fake")
        call.arguments["backend_options"] = None
        return create(*call.args, **call.kwargs)

    os.environ |= {"RANK": str(rank), "WORLD_SIZE": str(world_size), "GLOO_SOCKET_IFNAME": "lo"}
    dist.distributed_c10d._new_process_group_helper = create_on_this_host
    dist.init_process_group(
        "gloo" if len(present) == world_size > 1 else "fake",
        rank=rank,
        world_size=world_size,
        store=dist.FileStore(str(store), -1),
    )
    # The factory may be the job's own set-up code.
    dist.init_process_group = lambda *_args, **_kwargs: None
    if len(present) != world_size:
        _keep_own_objects()


def _keep_own_objects() -> None:
    """What the fake backend leaves in a buffer cannot be unpickled or compared."""

    def all_gather_object(gathered: list[Any], own: Any, *_args: Any, **_kwargs: Any) -> None:
        gathered[:] = [own] * len(gathered)

    vars(dist).update(
        all_gather_object=all_gather_object,
        broadcast_object_list=lambda *_args, **_kwargs: None,
        _verify_params_across_processes=lambda *_args, **_kwargs: None,
    )
