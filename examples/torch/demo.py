"""A DDP job that does not watch itself, with a rank that starts to get last bits wrong.

sdcwatch run --out evidence -- torchrun --nproc-per-node 4 examples/torch/demo.py --faulty-rank 2
"""

from typing import Any

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sdcwatch.faults

FAULTS: dict[str, Any] = {"gemm": {"rate": 0.1}, "optimizer": {"max_strikes": 1}}

options = common.parser(__doc__)
options.add_argument("--fault", choices=FAULTS, default="gemm")
options.add_argument("--faulty-rank", type=int)
options.add_argument("--faulty-step", type=int, default=30)
arguments = options.parse_args()

device = common.join_job()
gpt = common.GPT(width=64).to(device)
model = DistributedDataParallel(gpt)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
batches = common.Batches(arguments.text, dist.get_rank(), device)

for step in range(arguments.steps):
    if dist.get_rank() == arguments.faulty_rank and step == arguments.faulty_step:
        sdcwatch.faults.inject(
            arguments.fault, effect="low_mantissa_bit", **FAULTS[arguments.fault]
        )
    tokens, targets = batches.next(size=8)
    loss = common.cross_entropy(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

common.leave_job(model.parameters(), loss.item())
