"""A DDP job that knows nothing of sdcwatch, with a rank whose optimizer gets one bit wrong.

sdcwatch run --out evidence -- torchrun --nproc-per-node 4 examples/torch/demo.py --faulty-rank 2
"""

import common
import defect
import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

options = common.parser(__doc__)
options.add_argument("--faulty-rank", type=int)
options.add_argument("--faulty-step", type=int, default=30)
arguments = options.parse_args()

device = common.join_job()
gpt = common.GPT(width=64).to(device)
model = DistributedDataParallel(gpt)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
batches = common.Batches(arguments.text, dist.get_rank(), device)


def strike(updated: Tensor, *_operands: object) -> None:
    victim = gpt.get_parameter("blocks.1.up.weight")
    if step == arguments.faulty_step and updated.data_ptr() == victim.data_ptr():
        defect.flip_last_bit(updated)


if dist.get_rank() == arguments.faulty_rank:
    defect.after_kernel("aten::addcdiv_", device, strike)

for step in range(arguments.steps):
    tokens, targets = batches.next(size=8)
    loss = common.cross_entropy(model(tokens), targets)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 50 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}", flush=True)

common.leave_job(model.parameters(), loss.item())
