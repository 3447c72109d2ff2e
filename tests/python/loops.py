"""Small pieces of training loops, for the ranks of a test."""

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

CPU = torch.device("cpu")


def start():
    """Joins the job, and returns this rank's batches."""
    common.join_job()
    return common.Batches(common.TEXT, dist.get_rank(), CPU)


def adam(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 3e-3} | options)


def ddp_job(**options):
    batches = start()
    model = DistributedDataParallel(common.GPT(), **options)
    return model, adam(model), batches


def loss_of(model, batches, size=4):
    tokens, targets = batches.next(size)
    return common.cross_entropy(model(tokens), targets)


def train(model, optimizer, batches, steps):
    for _ in range(steps):
        loss_of(model, batches).backward()
        optimizer.step()
        optimizer.zero_grad()


def bits_of(*models):
    return [
        p.detach().flatten().view(torch.uint8).numpy().tobytes()
        for m in models
        for p in m.parameters()
    ]
