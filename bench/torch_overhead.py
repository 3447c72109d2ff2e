"""The step time that passive watching adds to a DDP job.

torchrun --standalone --nproc-per-node 2 bench/torch_overhead.py [--pairs N]

Watched and unwatched runs take turns in one job, in an order that flips from pair to pair.
"""

import argparse
import contextlib
import tempfile

import timing

# isort: split
import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

CONTEXT, BATCH = 256, 16
STEPS_PER_RUN = 2  # The optimizer's state takes two steps to go round.


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--pairs", type=int, default=20)
    pairs = options.parse_args().pairs
    device = common.join_job()
    model = DistributedDataParallel(common.GPT(384, 6, CONTEXT, 6).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = common.Batches(common.TEXT, dist.get_rank(), device, CONTEXT)

    def train(steps: int, batch: int) -> None:
        for _ in range(steps):
            tokens, targets = batches.next(batch)
            common.cross_entropy(model(tokens), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()

    def step_seconds(watched: bool) -> float:
        with contextlib.ExitStack() as stack:
            if watched:
                out = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(sdcwatch.watch(model, optimizer, out=out, verify=0))
            train(1, 1)  # The watcher sets itself up in its first step.
            dist.barrier()
            return timing.seconds(lambda: train(STEPS_PER_RUN, BATCH)) / STEPS_PER_RUN

    train(2, BATCH)
    runs = [
        {watched: step_seconds(watched) for watched in (pair % 2 == 0, pair % 2 == 1)}
        for pair in range(pairs)
    ]
    added, margin = timing.mean_and_margin([run[True] / run[False] - 1 for run in runs])
    if dist.get_rank() == 0:
        size = sum(p.numel() for p in model.parameters())
        step = sum(run[False] for run in runs) / pairs
        print(f"{size:,} parameters, {CONTEXT * BATCH} tokens, {step:.3f} s a step ({device.type})")
        print(f"watching adds {added:+.2%} ± {margin:.2%} (95%, {pairs} pairs)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
