"""Fully sharded data parallel, in both of torch's forms, and with replicated shards (HSDP).

torchrun --nproc-per-node 4 examples/torch/train_fsdp.py --version 2 --replicas 2
"""

import common
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import sdcwatch

options = common.parser(__doc__)
options.add_argument("--version", type=int, choices=(1, 2), default=2)
options.add_argument("--replicas", type=int, default=1, help="how many ranks hold each shard")
options.add_argument("--flat", action="store_true", help="FSDP1 without use_orig_params")
arguments = options.parse_args()

device = common.join_job()
mesh = init_device_mesh(
    device.type,
    (arguments.replicas, dist.get_world_size() // arguments.replicas),
    mesh_dim_names=("replicate", "shard"),
)
is_hybrid = arguments.replicas > 1
mesh = mesh if is_hybrid else mesh["shard"]

gpt = common.GPT().to(device)
model: nn.Module = gpt
if arguments.version == 2:
    for part in (*gpt.blocks, gpt):
        fully_shard(part, mesh=mesh)
else:
    model = FullyShardedDataParallel(
        gpt,
        device_mesh=mesh,
        device_id=device,
        auto_wrap_policy=ModuleWrapPolicy([common.Block]),
        sharding_strategy=ShardingStrategy["HYBRID_SHARD" if is_hybrid else "FULL_SHARD"],
        use_orig_params=not arguments.flat,
    )
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
batches = common.Batches(arguments.text, dist.get_rank(), device)

sdcwatch.watch(model, optimizer)

for _ in range(arguments.steps):
    tokens, targets = batches.next()
    loss = common.cross_entropy(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

common.leave_job(model.parameters(), loss.item())
