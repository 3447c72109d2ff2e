"""A million steps of a tiny DDP job at default settings, and then its verdict.

torchrun --standalone --nproc-per-node 2 bench/torch_soak.py [--steps N]

Each rank's log is capped at 16 MiB, so that the cap is met early.
"""

import argparse
import os
import subprocess
from pathlib import Path

import timing

# isort: split
import common
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sdcwatch
from sdcwatch._runtime.session import Session

LOG_BYTES = 16 << 20
LOOKS = 10


def resident_mib(process: int) -> float:
    pages = int(Path(f"/proc/{process}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGESIZE") / 2**20


def disk_mib(folder: str) -> float:
    """du passes over a segment that goes while it counts."""
    counted = subprocess.run(["du", "-sb", folder], capture_output=True, text=True).stdout
    return int(counted.split()[0]) / 2**20


def soak(out: str, steps: int, device: torch.device) -> None:
    model = DistributedDataParallel(nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 8)).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def train() -> None:
        for _ in range(steps // LOOKS):
            tokens = torch.randint(256, (1, 4), device=device)
            (model(tokens) - torch.randn(8, device=device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

    with sdcwatch.watch(model, optimizer, out=out, job_id="soak", max_log_bytes=LOG_BYTES):
        for look in range(1, LOOKS + 1):
            seconds = timing.seconds(train)
            if Session.current is not None and (judge := Session.current.judge.process):
                files, threads = (len(os.listdir(f"/proc/self/{part}")) for part in ("fd", "task"))
                print(
                    f"{look * (steps // LOOKS):9,} steps, {seconds:.0f} s:"
                    f" rank {resident_mib(os.getpid()):.1f} MiB, {files} files, {threads} threads;"
                    f" judge {resident_mib(judge.pid):.1f} MiB; disk {disk_mib(out):.1f} MiB",
                    flush=True,
                )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--steps", type=int, default=1_000_000)
    steps = options.parse_args().steps
    device = common.join_job()
    torch.manual_seed(dist.get_rank())
    with timing.judged_folder() as out:
        soak(out, steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
