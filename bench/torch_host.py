"""What watching costs the host at 1,000 parameters, and its memory over 100,000 steps.

torchrun --standalone --nproc-per-node 2 bench/torch_host.py

The tensors are tiny, so that the time is that of the hooks and not of the scans.
"""

import gc
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any

import timing  # noqa: F401  For its path.

# isort: split
import common
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sdcwatch


def job(
    model: nn.Module, device: torch.device
) -> tuple[nn.Module, torch.optim.Optimizer, Callable[[], None]]:
    ddp = DistributedDataParallel(model.to(device))
    optimizer = torch.optim.AdamW(ddp.parameters(), lr=1e-4, fused=True)
    tokens = torch.randint(common.VOCABULARY, (1, 4), device=device)

    def step() -> None:
        ddp(tokens).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return ddp, optimizer, step


class PythonClock:
    """Adds up the time during which one of the package's frames is the innermost.

    That leaves out its calls into C++, and takes in much of this clock's own cost.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._package = str(Path(sdcwatch.__file__).parent)
        self._since: float | None = None

    def __call__(self, frame: FrameType, event: str, _argument: Any) -> None:
        now = time.perf_counter()
        if self._since is not None:
            self.seconds += now - self._since
        running = frame.f_back if event == "return" else frame
        ours = running is not None and running.f_code.co_filename.startswith(self._package)
        self._since = time.perf_counter() if ours and event != "c_call" else None


def host_time(device: torch.device, out: str) -> str:
    model, optimizer, step = job(common.GPT(width=8, depth=67, context=4, heads=1), device)

    def fastest(steps: int = 25) -> float:
        times = []
        for _ in range(steps):
            start = time.thread_time()
            step()
            times.append(time.thread_time() - start)
        return min(times)

    added, python = [], []
    gc.disable()
    for _ in range(8):
        unwatched = fastest()
        with sdcwatch.watch(model, optimizer, out=out):
            added.append(fastest() - unwatched)
            sys.setprofile(clock := PythonClock())
            step()
            sys.setprofile(None)
            python.append(clock.seconds)
    gc.enable()
    return (
        f"{len(list(model.parameters())):,} parameters: {1e3 * sorted(python)[4]:.2f} ms a step in "
        f"Python, and {1e3 * sorted(added)[4]:.1f} ms in all, with 4,000 scans on the {device.type}"
    )


def memory(device: torch.device, out: str) -> str:
    model, optimizer, step = job(nn.Sequential(nn.Embedding(256, 8), nn.Linear(8, 8)), device)
    sizes = []
    with sdcwatch.watch(model, optimizer, out=out):
        for _ in range(10):
            for _ in range(10_000):
                step()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            sizes.append(f"{pages * os.sysconf('SC_PAGESIZE') / 2**20:.1f}")
    return f"resident MiB after each 10,000 steps: {' '.join(sizes)}"


def main() -> None:
    device = common.join_job()
    for measure in (host_time, memory):
        with tempfile.TemporaryDirectory() as out:
            result = measure(device, out)
        if dist.get_rank() == 0:
            print(result, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
