"""One rank of a job that budget.py counts. Usage: budget_rank.py JOB LAYOUT STEPS SHRINK OUT"""

import contextlib
import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import timing
import workloads

# isort: split
import common
import cudasim  # type: ignore[import-not-found]
import torch
import torch.distributed as dist

import sdcwatch

# The verifier takes its memory after three steps, and the context copies its inputs for as long.
WARM_STEPS = 4
WHOLE_LOG: dict[str, Any] = {"log_bytes_per_step": 1 << 20}


def train(step: Callable[[], object], label: str, steps: int) -> None:
    for _ in range(steps):
        step()
        torch.cuda.synchronize()
        if dist.get_rank() == 0:
            cudasim.mark(label)


def probe_all_shapes(job: Any, out: str) -> None:
    """Verifies all of one step, since a shape's first check costs threefold, but only once."""
    for share in ("1", "0"):
        order = [timing.PROGRAM, "control", out, "--verify", share]
        while dist.get_rank() == 0 and subprocess.run(order, capture_output=True).returncode != 0:
            time.sleep(0.5)  # Until the log is on disk.
        time.sleep(1)  # The job polls its control file four times a second.
        train(job.step, "warm-up", 1)


def count_watched(job: Any, steps: int, in_graph: bool = False, **settings: Any) -> None:
    # DDP waits for the GPU in its first ten steps. Only the small jobs' waits are counted.
    train(job.step, "warm-up", 11 if "verify" in settings else 2)
    if in_graph:
        job.capture()
        train(job.step, "warm-up", 1)
    train(job.step, "unwatched", 2)
    if in_graph:
        job.drop_graph()
    with contextlib.ExitStack() as stack:
        if dist.get_rank() == 0:  # No rank waits for another's watcher, and only this is counted.
            stack.enter_context(sdcwatch.watch(job.model, job.optimizer, **WHOLE_LOG | settings))
        train(job.step, "warm-up", WARM_STEPS)
        if "verify" not in settings:
            probe_all_shapes(job, settings["out"])
        if in_graph:
            job.capture()
            train(job.step, "warm-up", WARM_STEPS)
        train(job.step, "watched", steps)


def facts_in(out: str, steps: int, shrink: int) -> dict[str, float]:
    """What rank 0's log says of its watched steps, scaled to the full size."""
    dump = subprocess.run(
        [timing.PROGRAM, "dump", out, "--rank=0"], capture_output=True, check=True
    )
    rows = [json.loads(line) for line in dump.stdout.splitlines()]
    first = max(row["step"] for row in rows if row["type"] == "step") - steps + 1
    rows = [row for row in rows if row.get("step", -1) >= first]
    gathers = [r for r in rows if r["type"] == "input" and r["operation"] == "all_gather"]
    sizes = {"fp32": 4, "bf16": 2, "int8": 1}
    efforts = [row for row in rows if row["type"] == "effort"]
    return {
        "gathers": len(gathers) / steps,
        "gathered_bytes": sum(r["count"] * sizes[r["dtype"]] for r in gathers) * shrink**2 / steps,
        "checked": sum(r["picked"] for r in efforts) / max(1, sum(r["seen"] for r in efforts)),
        "one_in": max(row.get("one_in", 1) for row in rows if row["type"] == "gradient"),
    }


def main() -> None:
    name, layout, out = sys.argv[1], sys.argv[2], sys.argv[5]
    steps, shrink = int(sys.argv[3]), int(sys.argv[4])
    common.join_job()
    workloads.allow_integer_histograms()
    job: Any
    if name == "megatron":
        from megatron_job import MegatronJob

        job = MegatronJob()
        count_watched(job, steps, out=out, verify=0)
        train(job.step_with_nan_check, "its own check for NaN", 2)
        train(job.step_with_hash_check, "its own check of the weights", 2)
    elif name.startswith("small"):
        job = workloads.Job(workloads.sixteen_layers(int(name.removeprefix("small"))), layout, 1)
        count_watched(job, steps, out=out, verify=0, replicas=False)
    else:
        sdcwatch._C.scale_cost_model(1 / shrink**2, 1 / shrink**3)
        job = workloads.Job(workloads.RECIPES[name](shrink), layout, shrink)
        memory = {"verify_bytes": (1 << 30) // shrink**2, "context_bytes": (256 << 20) // shrink**2}
        count_watched(job, steps, layout == "graph", out=out, **memory)
    dist.barrier()
    if dist.get_rank() == 0:
        print(json.dumps(facts_in(out, steps, shrink) | {"parameters": job.parameters}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
