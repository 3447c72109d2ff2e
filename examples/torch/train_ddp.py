"""DistributedDataParallel.

torchrun --nproc-per-node 4 examples/torch/train_ddp.py
"""

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

arguments = common.parser(__doc__).parse_args()
device = common.join_job()
model = DistributedDataParallel(common.GPT().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
batches = common.Batches(arguments.text, dist.get_rank(), device)

watcher = sdcwatch.watch(model, optimizer)

for _ in range(arguments.steps):
    tokens, targets = batches.next()
    loss = common.cross_entropy(model(tokens), targets)
    watcher.record_loss(loss)  # Optional.
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

common.leave_job(model.parameters(), loss.item())
