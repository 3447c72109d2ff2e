"""One replica group of torchft, which is a torch.distributed job by itself."""

import os
import socket
from datetime import timedelta

import common
import torch
import torch.distributed as dist
from loops import CPU, adam, bits_of, loss_of
from torch.distributed.fsdp import fully_shard

STEPS = 12


def replica_group(groups, meeting, before_training=None):
    """The launcher's ranks are dealt out to `groups` jobs. With several ranks, each is sharded."""
    import torchft
    from torchft.coordination import LighthouseServer

    socket.gethostname = lambda: "localhost"
    size = int(os.environ["WORLD_SIZE"]) // groups
    group, rank = divmod(int(os.environ["RANK"]), size)
    addresses = dist.FileStore(str(meeting))
    if (group, rank) == (0, 0):
        lighthouse = LighthouseServer(bind="127.0.0.1:0", min_replicas=groups)
        addresses.set("lighthouse", "http://127.0.0.1:" + lighthouse.address().rpartition(":")[2])
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        addresses.set(f"port{group}", str(store.port))
    port = int(addresses.get(f"port{group}"))
    if before_training:
        before_training[0](*before_training[1:])
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MASTER_PORT=str(port))
    if size > 1:
        dist.init_process_group(
            "gloo", store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=size
        )

    torch.manual_seed(0)
    model = common.GPT()
    if size > 1:
        fully_shard(model)
    inner = adam(model)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(timedelta(seconds=60)),
        lambda state: (model.load_state_dict(state[0]), inner.load_state_dict(state[1])),
        lambda: (model.state_dict(), inner.state_dict()),
        min_replica_size=groups,
        replica_id=f"group{group}",
        lighthouse_addr=addresses.get("lighthouse").decode(),
        hostname="localhost",
        init_sync=size == 1,  # Sharded groups would wait for each other's weights for good.
    )
    optimizer = torchft.Optimizer(manager, inner)
    if size > 1:
        model.set_all_reduce_hook(lambda shard: manager.allreduce(shard).wait())
    trained = model if size > 1 else torchft.DistributedDataParallel(manager, model)
    batches = common.Batches(common.TEXT, group * size + rank, CPU)
    while manager.current_step() < STEPS:
        optimizer.zero_grad()
        loss_of(trained, batches).backward()
        optimizer.step()

    addresses.set(f"done{group}.{rank}", "")
    addresses.wait([f"done{g}.{r}" for g in range(groups) for r in range(size)])
    return (
        [p.detach().to_local().tolist() for p in model.parameters()] if size > 1 else bits_of(model)
    )
