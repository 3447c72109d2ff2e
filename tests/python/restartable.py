"""A small DDP job that resumes to the bit. It forks its own ranks, which saves importing torch.

restartable.py FOLDER RANKS [FIRST_RANK WORLD_SIZE PORT]. BAD names a card that errs from step 60
on, and FLIP a rank whose weight has a bit flipped then, once. STEPS is the job's length.
"""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

import sdcwatch

BAD_STEP, STEPS = 60, int(os.environ.get("STEPS", 100))


def train(folder, resume, **settings):
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[int(os.environ["LOCAL_RANK"])]
    os.environ["SDCWATCH_DEVICE_ID"] = card
    torch.manual_seed(0)
    net = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(16, 16), nn.Tanh())))
    model = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True)
    optimizer, first = torch.optim.AdamW(model.parameters(), foreach=False), 0
    if resume:
        weights, state, first = torch.load(resume).values()
        net.load_state_dict(weights)
        optimizer.load_state_dict(state)
    if settings:
        sdcwatch.watch(model, optimizer, **settings)
    is_bad = card == os.environ.get("BAD")
    for step in range(first, STEPS):
        if is_bad and step == max(first, BAD_STEP):
            sdcwatch.faults.inject("gemm", effect="high_mantissa_bit", rate=0.2)
        if (str(rank), step) == (os.environ.get("FLIP"), BAD_STEP) and not (
            folder / "flipped"
        ).exists():
            (folder / "flipped").touch()
            sdcwatch.faults.corrupt(net[2].weight.data, effect="high_mantissa_bit")
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(100 * step + rank))
        (model(x) - x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        time.sleep(float(os.environ.get("PAUSE", 0)) * (step >= BAD_STEP))
        if rank == 0 and (step + 1) % 20 == 0:
            state = {
                "model": net.state_dict(),
                "optimizer": optimizer.state_dict(),
                "step": step + 1,
            }
            torch.save(state, folder / f"step{step + 1}.pt")
    dist.barrier()
    return sdcwatch.scan(torch.cat([weight.flatten() for weight in net.parameters()])).digest


def launch(folder, ranks, first_rank="0", world_size=None, port=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = port or str(probe.getsockname()[1])
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE=world_size or ranks)
    running = set()
    for local in range(int(ranks)):
        if (child := os.fork()) == 0:
            os.environ.update(RANK=str(int(first_rank) + local), LOCAL_RANK=str(local))
            resume = os.environ.get("ALWAYS_FROM") or os.environ.get("SDCWATCH_RESUME_FROM")
            print(f"weights {train(Path(folder), resume)}\n", end="")
            return
        running.add(child)

    def end_ranks(*_):
        for child in running:
            os.kill(child, signal.SIGKILL)

    signal.signal(signal.SIGTERM, end_ranks)
    statuses = []
    while running:
        child, status = os.wait()
        running.discard(child)
        statuses.append(status)
    sys.exit(any(statuses))


if __name__ == "__main__":
    launch(*sys.argv[1:])
