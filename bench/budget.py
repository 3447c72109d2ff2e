"""What watching adds to a step on a GPU: counted on cudasim, and turned into time by a model.

python bench/budget.py CUDASIM [--only TEXT] [--steps N]

Nothing here is timed. The jobs of workloads.py run 16 times narrower, with sdcwatch's cost model
shrunk alike so that it makes the plans of the full size, and the counts are scaled back up.
docs/figures.md has the method.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from counts import BYTES_PER_SECOND, LAUNCH_SECONDS, Kernel, Step, read_steps

SHRINK = 16
JOBS = ("llama_1b", "llama_8b", "gpt2", "finetune", "checkpointed", "moe", "resnet")
LAYOUTS = ("alone", "ddp", "fsdp")
SMALL_JOBS = [("ddp", 1), ("ddp", 4), ("ddp", 32), ("fsdp", 1), ("fsdp", 4), ("fsdp", 32)]
MEGATRON_BUCKET = 40_000_000  # Its default, in elements.

Steps = dict[str, list[Step]]


def count(
    cudasim: Path, job: str, layout: str, steps: int, shrink: int
) -> tuple[Steps, dict[str, float]]:
    """Runs budget_rank.py. Gives its steps by their labels, and the facts that it has printed."""
    ranks = 1 if layout in ("alone", "graph") else 2
    with tempfile.TemporaryDirectory() as folder:
        stats = Path(folder, "stats")
        command = [cudasim, "--torch", f"--devices={ranks}", f"--stats={stats}", "--no-reorder"]
        command += [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={ranks}", Path(__file__).with_name("budget_rank.py")]
        command += [job, layout, str(steps), str(shrink), Path(folder, "evidence")]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0"}
        done = subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True
        )
        if done.returncode != 0:
            sys.exit(f"{job} under {layout} has failed:\n{done.stdout}{done.stderr}")
        return read_steps(stats, shrink), json.loads(done.stdout.splitlines()[-1])


def added(steps: Steps, label: str, measure: Callable[[Step], float]) -> list[float]:
    """For each step with that label, the work that it has beyond an unwatched step's."""
    plain = statistics.fmean(map(measure, steps["unwatched"]))
    return [measure(step) - plain for step in steps[label]]


def row(cells: Iterable[object]) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def header(*names: str) -> None:
    print()
    row(names)
    row(["---"] * len(names))


def print_counts(name: str, steps: Steps, label: str, parameters: float) -> None:
    launches = added(steps, label, lambda step: len(step.kernels) + step.copies)
    read = added(steps, label, lambda step: sum(kernel.read_bytes for kernel in step.kernels))
    # Torch asks which device is current several times in each op, whoever calls it.
    calls = added(steps, label, lambda step: step.calls.total() - step.calls["cudaGetDevice"])
    waits = added(steps, label, lambda step: step.waits)
    mean = statistics.fmean
    cells = [f"{mean(launches):.0f}", f"{max(launches):.0f}", f"{mean(read) / parameters:.1f}"]
    row([name, *cells, f"{mean(calls):.0f}", f"{mean(waits):.0f}"])


def cost_of(job: str, layout: str, steps: Steps, facts: dict[str, float]) -> list[str]:
    def time_of(is_counted: Callable[[Kernel], bool]) -> float:
        def measure(step: Step) -> float:
            return sum(sum(kernel.parts) for kernel in step.kernels if is_counted(kernel))

        return statistics.fmean(added(steps, "watched", measure))

    def is_check(kernel: Kernel) -> bool:
        name = kernel.name
        return "sdcwatch" not in name or "pass_kernel" in name or "board_kernel" in name

    # A job's kernel takes the longest of its three times, and one of sdcwatch's takes their sum.
    step = statistics.fmean(sum(max(k.parts) for k in s.kernels) for s in steps["unwatched"])
    copies = LAUNCH_SECONDS * statistics.fmean(added(steps, "watched", lambda s: s.copies))
    whole, verifying = time_of(lambda _: True) + copies, time_of(is_check)
    if job == "checkpointed":  # The digests of its two passes, without FSDP's and the capture's.
        verifying += time_of(lambda kernel: kernel.is_digest)
        verifying -= LAUNCH_SECONDS * (1 + facts["gathers"])
        verifying -= facts["gathered_bytes"] / BYTES_PER_SECOND
    # Megatron's check for NaN takes the norm of each bucket of fp32 gradients.
    parameters = facts["parameters"] * SHRINK**2
    buckets = math.ceil(parameters / MEGATRON_BUCKET)
    theirs = 4 * parameters / BYTES_PER_SECOND + 3 * LAUNCH_SECONDS * buckets
    cells = [job, layout, f"{1e3 * step:.0f}", f"{whole / step:.2%}", f"{verifying / whole:.0%}"]
    return [*cells, f"{facts['checked']:.2%}", f"{facts['one_in']:.0f}", f"{theirs / step:.2%}"]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("cudasim", type=Path, help="its `run` script")
    options.add_argument("--only", default="", help="part of a job and its layout, as 'gpt2 ddp'")
    options.add_argument("--steps", type=int, default=32)
    arguments = options.parse_args()
    print(
        "Counted on a simulator, and MODELLED at 3 TB/s, 5 µs a launch and 400 TFLOP/s. Not timed."
    )

    header(
        "a step gains",
        "launches and copies",
        "at most",
        "bytes read for each parameter",
        "CUDA calls",
        "waits",
    )
    for layout, microbatches in SMALL_JOBS:
        if arguments.only in (name := f"16 layers {layout}, {microbatches} microbatches"):
            steps, facts = count(arguments.cudasim, f"small{microbatches}", layout, 16, 1)
            print_counts(name, steps, "watched", facts["parameters"])
    if arguments.only in "megatron":
        steps, facts = count(arguments.cudasim, "megatron", "ddp", 16, 1)
        for label in [label for label in steps if label not in ("unwatched", "warm-up")]:
            print_counts(f"Megatron, {label}", steps, label, facts["parameters"])

    header(
        "job",
        "layout",
        "step, ms",
        "cost",
        "of which verifying",
        "ops verified",
        "gradients read, 1 in",
        "Megatron's NaN check",
    )

    def cells_of(name: str) -> list[str]:
        job, layout = name.split()
        return cost_of(job, layout, *count(arguments.cudasim, job, layout, arguments.steps, SHRINK))

    names = [f"{job} {layout}" for job in JOBS for layout in LAYOUTS]
    names.append("llama_1b graph")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for cells in pool.map(cells_of, [name for name in names if arguments.only in name]):
            row(cells)


if __name__ == "__main__":
    main()
