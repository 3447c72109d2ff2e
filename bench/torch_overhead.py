"""The step time that a check adds to a DDP job on two ranks.

torchrun --standalone --nproc-per-node 4 bench/torch_overhead.py CHECK [--job SIZE] [--pairs N]

Two such jobs take turns step by step, so that a noisy neighbour hits both alike. Each is the
watched one for half of the pairs. With `--nproc-per-node 2`, one watched job takes as many steps as
there are pairs, and its verdict gives the overhead by sdcwatch's own clocks.
"""

import argparse
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import timing

# isort: split
import campaign_runs
import common
import torch
import torch.distributed as dist
from sdcguard import SDCGuard
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

SETTINGS: dict[str, dict[str, Any]] = {
    "default": {},
    "passive": {"verify": 0},
    "checkpointing": {"verify": 0},
}
# Width, depth, context, heads and batch.
JOBS = {"tiny": (32, 2, 32, 4, 4), "medium": (192, 12, 128, 3, 12)}


class Job:
    def __init__(self, size: str, checkpointed: bool, device: torch.device) -> None:
        width, depth, context, heads, self._batch = JOBS[size]
        gpt = common.GPT(width, depth, context, heads)
        for block in gpt.blocks if checkpointed else []:
            block.__class__ = campaign_runs.CheckpointedBlock
        self.group, _ = dist.new_subgroups(2)
        self.model = DistributedDataParallel(gpt.to(device), process_group=self.group)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self._batches = common.Batches(common.TEXT, dist.get_rank() % 2, device, context)
        self.tokens = context * self._batch

    def step(self, around: Any = None) -> torch.Tensor:
        tokens, targets = self._batches.next(self._batch)
        with around or contextlib.nullcontext():
            loss = common.cross_entropy(self.model(tokens), targets)
            loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if loss.is_cuda:
            torch.cuda.synchronize()
        return loss


@contextlib.contextmanager
def checked(job: Job, check: str | None) -> Iterator[Callable[[int], object]]:
    """Gives what takes a step."""
    if check == "sdcguard":
        guard = SDCGuard(every=campaign_runs.EVERY).protect(job.model.module)
        yield lambda step: job.step(guard.on_step(step))
        guard.unprotect()
        return
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        if check is not None:
            stack.enter_context(
                sdcwatch.watch(job.model, job.optimizer, out=out, **SETTINGS[check])
            )
        yield lambda _step: job.step()


def print_verdict(job: Job, check: str, steps: int) -> None:
    with (
        timing.judged_folder() as out,
        sdcwatch.watch(job.model, job.optimizer, out=out, **SETTINGS[check]),
    ):
        for _ in range(steps):
            job.step()


def print_added_time(job: Job, check: str, pairs: int) -> None:
    mine = dist.get_rank() // 2
    steps = pairs // 2
    seconds = torch.zeros(2, steps, 2)  # By half, step, and whether it is watched.
    for half in range(2):
        with checked(job, check if mine == half else None) as take_step:
            for step in range(-2, steps):
                for turn in (step % 2, 1 - step % 2):
                    dist.barrier()
                    if turn == mine:
                        taken = timing.seconds(
                            functools.partial(take_step, step + campaign_runs.EVERY)
                        )
                        seconds[half, max(step, 0), int(mine == half)] = taken
    seconds = seconds.flatten(0, 1).to(next(job.model.parameters()).device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    if dist.get_rank() == 0:
        plain = seconds[:, 0].mean().item()
        added, margin = timing.mean_and_margin(((seconds[:, 1] - seconds[:, 0]) / plain).tolist())
        size = sum(p.numel() for p in job.model.parameters())
        print(f"{size:,} parameters, {job.tokens} tokens, {plain:.4g} s a step")
        print(f"{check} adds {added:+.2%} ± {margin:.2%} (95%, {2 * steps} pairs)")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("check", choices=[*SETTINGS, "sdcguard"])
    options.add_argument("--job", choices=JOBS, default="medium")
    options.add_argument("--pairs", type=int, default=160)
    arguments = options.parse_args()
    job = Job(arguments.job, arguments.check == "checkpointing", common.join_job())
    measure = print_verdict if dist.get_world_size() == 2 else print_added_time
    measure(job, arguments.check, arguments.pairs)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
