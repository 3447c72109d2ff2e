"""How soon a slow rank is named, and how often a healthy one is.

torchrun --standalone --nproc-per-node 2 bench/torch_stragglers.py [--slowdown 0.1] [--jobs N]
"""

import argparse
import json
import subprocess
import tempfile
import time
from typing import Any

import timing

# isort: split
import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import sdcwatch


def train(out: str, steps: int, slowdown: float, is_paced: bool, device: torch.device) -> None:
    """A paced model sleeps for most of its time, and so is as steady as a GPU."""
    model = common.GPT().to(device)
    wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(wrapped.parameters())
    batches = common.Batches(common.TEXT, dist.get_rank(), device)
    pause = 0.0
    model.blocks[-1].register_forward_hook(lambda *_: time.sleep(pause + 0.15 * is_paced))
    with sdcwatch.watch(wrapped, optimizer, out=out):
        for _ in range(steps):
            began = time.perf_counter()
            tokens, targets = batches.next(4 if is_paced else 96)
            common.cross_entropy(wrapped(tokens), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
            pause = slowdown * (time.perf_counter() - began - pause)


def findings_in(out: str) -> list[dict[str, Any]]:
    verdict = subprocess.run([timing.PROGRAM, "analyze", out, "--json"], capture_output=True).stdout
    return [each for each in json.loads(verdict)["findings"] if each["kind"] != "numeric"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slowdown", type=float, default=0.1)
    parser.add_argument("--jobs", type=int, default=6)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--paced", action="store_true")
    arguments = parser.parse_args()
    device = common.join_job()
    named = others = 0
    with tempfile.TemporaryDirectory() as scratch:
        folders = [scratch]
        dist.broadcast_object_list(folders)
        for job in range(arguments.jobs):
            out = f"{folders[0]}/{job}"
            slow = job % dist.get_world_size() if arguments.slowdown else -1
            slowdown = arguments.slowdown if dist.get_rank() == slow else 0
            train(out, arguments.steps, slowdown, arguments.paced, device)
            dist.barrier()
            ranks = [each["rank"] for each in findings_in(out)] if dist.get_rank() == 0 else []
            named += ranks.count(slow)
            others += len(ranks) - ranks.count(slow)
            dist.barrier()
    if dist.get_rank() == 0:
        print(
            f"{arguments.jobs} jobs of {arguments.steps} steps, "
            f"one rank {arguments.slowdown:.0%} slower:"
        )
        print(f"  it was named in {named}; other findings: {others}")


if __name__ == "__main__":
    main()
