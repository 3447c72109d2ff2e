"""The step time that watching adds on real GPUs, for the jobs that bench/budget.py counts.

torchrun --standalone --nproc-per-node N bench/torch_gpu.py [JOB ...] [--layout LAYOUT]

Watched and unwatched runs alternate. Each result is printed beside the verdict's own `overhead`.
"""

import argparse
import contextlib
import functools
import gc
import json
import shutil
import statistics
import subprocess
import sys
import tempfile

import timing
import workloads

# isort: split
import common
import torch
import torch.distributed as dist

import sdcwatch

WARM_STEPS = 6  # The verifier takes its memory after the third.
ROUNDS = 3


def train(job: workloads.Job, steps: int) -> None:
    for _ in range(steps):
        job.step()
    torch.cuda.synchronize()


def compare(job: workloads.Job, steps: int, out: str) -> str:
    train(job, WARM_STEPS)
    times: dict[bool, list[float]] = {False: [], True: []}
    for spell in range(2 * ROUNDS):
        is_watched = spell % 2 == 1
        with contextlib.ExitStack() as stack:
            if is_watched:
                stack.enter_context(sdcwatch.watch(job.model, job.optimizer, out=f"{out}/{spell}"))
                train(job, WARM_STEPS)
            times[is_watched].append(timing.seconds(functools.partial(train, job, steps)) / steps)
    dist.barrier()
    if dist.get_rank() != 0:
        return ""
    judged = subprocess.run(
        [timing.PROGRAM, "analyze", f"{out}/{spell}", "--json"], capture_output=True
    )
    verdict = json.loads(judged.stdout)
    plain, watched = (statistics.median(times[each]) for each in (False, True))
    overhead = verdict["overhead"]
    return (
        f"{1e3 * plain:.1f} ms a step, {watched / plain - 1:+.2%} watched; {verdict['verdict']}, "
        f"with {overhead['device']:.2%} of the GPU's time and {overhead['host']:.2%} of the host's"
    )


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(workloads.RECIPES))
    options.add_argument("--layout", choices=workloads.LAYOUTS, default="alone")
    options.add_argument("--steps", type=int, default=8, help="in each timed spell")
    options.add_argument("--shrink", type=int, default=1, help="as in workloads.py")
    arguments = options.parse_args()
    if unknown := set(arguments.jobs) - set(workloads.RECIPES):
        options.error(f"there is no job {unknown.pop()}")
    if common.join_job().type != "cuda":
        sys.exit("it needs a GPU for each rank")
    for name in arguments.jobs or [name for name in workloads.RECIPES if name != "liger"]:
        out = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
        dist.broadcast_object_list(out)
        recipe = workloads.RECIPES[name](arguments.shrink)
        job = workloads.Job(recipe, arguments.layout, arguments.shrink)
        if result := compare(job, arguments.steps, out[0]):
            print(f"{name}, {arguments.layout}: {result}", flush=True)
            shutil.rmtree(out[0])
        del job, recipe
        gc.collect()
        torch.cuda.empty_cache()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
