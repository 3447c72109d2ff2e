"""Shared by the PyTorch benchmarks. Importing it puts the examples' model on the path."""

import contextlib
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples/torch"))

PROGRAM = str(Path(sys.executable).with_name("sdcwatch"))


@contextlib.contextmanager
def judged_folder() -> Iterator[str]:
    """An evidence folder that all ranks share. Its verdict is printed when they are done."""
    import torch.distributed as dist  # Some benchmarks run without torch.

    with tempfile.TemporaryDirectory() as own:
        folders = [own]
        dist.broadcast_object_list(folders)
        yield folders[0]
        dist.barrier()
        if dist.get_rank() == 0:
            subprocess.run([PROGRAM, "analyze", own], check=True)


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def best_seconds(rivals: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    """Each call's least time. The calls alternate, so that a noisy neighbour hits all alike."""
    times = [[seconds(rival) for rival in rivals] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def mean_and_margin(values: Sequence[float]) -> tuple[float, float]:
    """The mean, and half of its 95% confidence interval. It needs 20 values or more."""
    return statistics.fmean(values), 2.09 * statistics.stdev(values) / math.sqrt(len(values))
