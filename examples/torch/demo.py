"""A DDP job that does not watch itself, with a card that starts to get last bits wrong.

sdcwatch run --out evidence -- torchrun --nproc-per-node 4 examples/torch/demo.py --faulty-rank 2
"""

import os
from pathlib import Path
from typing import Any

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sdcwatch.faults

FAULTS: dict[str, Any] = {"gemm": {"rate": 0.1}, "optimizer": {"max_strikes": 1}}

options = common.parser(__doc__)
options.add_argument("--checkpoints", type=Path, help="a folder to save to")
options.add_argument("--save-every", type=int, default=50)
options.add_argument("--resume", default=os.environ.get("SDCWATCH_RESUME_FROM"))
options.add_argument("--fault", choices=FAULTS, default="gemm")
options.add_argument("--faulty-rank", type=int)
options.add_argument("--faulty-card", help="an entry of CUDA_VISIBLE_DEVICES")
options.add_argument("--faulty-step", type=int, default=30)
arguments = options.parse_args()

device = common.join_job()
rank, card = dist.get_rank(), common.own_card(device)
is_faulty = rank == arguments.faulty_rank or (card is not None and card == arguments.faulty_card)
gpt = common.GPT(width=64).to(device)
# Without this option DDP reorders its sums after a first step, and a resumed job's bits differ.
model = DistributedDataParallel(gpt, find_unused_parameters=arguments.checkpoints is not None)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
batches = common.Batches(arguments.text, rank, device)

first_step = 0
if arguments.resume:
    saved = torch.load(arguments.resume, map_location=device)
    gpt.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    first_step = saved["step"]
    for _ in range(first_step):
        batches.next(size=8)

loss = torch.tensor(torch.nan)
for step in range(first_step, arguments.steps):
    if is_faulty and step == max(first_step, arguments.faulty_step):
        sdcwatch.faults.inject(
            arguments.fault, effect="low_mantissa_bit", **FAULTS[arguments.fault]
        )
    tokens, targets = batches.next(size=8)
    loss = common.cross_entropy(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and rank == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)
    if arguments.checkpoints and (step + 1) % arguments.save_every == 0 and rank == 0:
        state = {"model": gpt.state_dict(), "optimizer": optimizer.state_dict(), "step": step + 1}
        arguments.checkpoints.mkdir(parents=True, exist_ok=True)
        torch.save(state, arguments.checkpoints / f"step{step + 1}.pt")

common.leave_job(model.parameters(), loss.item())
