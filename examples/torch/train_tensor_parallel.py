"""Tensor parallelism with DTensor, alone or inside FSDP2.

torchrun --nproc-per-node 4 examples/torch/train_tensor_parallel.py --data-parallel 2
"""

import common
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

import sdcwatch

options = common.parser(__doc__)
options.add_argument("--data-parallel", type=int, default=1)
arguments = options.parse_args()

device = common.join_job()
mesh = init_device_mesh(
    device.type,
    (arguments.data_parallel, dist.get_world_size() // arguments.data_parallel),
    mesh_dim_names=("data", "tensor"),
)

model = common.GPT().to(device)
plan: dict[str, ParallelStyle] = {
    name: ColwiseParallel() for name in ("query", "key", "value", "up")
}
plan |= {name: RowwiseParallel() for name in ("project", "down")}
for block in model.blocks:
    parallelize_module(block, mesh["tensor"], plan)
if arguments.data_parallel > 1:
    for part in (*model.blocks, model):
        fully_shard(part, mesh=mesh["data"])
# The fused forms take no mix of DTensors and plain tensors.
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
batches = common.Batches(arguments.text, mesh.get_local_rank("data"), device)

sdcwatch.watch(model, optimizer)

for _ in range(arguments.steps):
    tokens, targets = batches.next()
    loss = common.cross_entropy(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

common.leave_job(model.parameters(), loss.item())
