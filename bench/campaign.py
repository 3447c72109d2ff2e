"""Which check catches which fault: in real training, and in single GEMMs of real depths.

torchrun --standalone --nproc-per-node 3 bench/campaign.py [--out DIR] [--seeds N] [--only TEXT]

Each run's results are appended to DIR/runs.jsonl, and a later call skips the runs that are there.
With --report it makes no run, and needs no torchrun. docs/figures.md has the method.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import timing  # noqa: F401  For the path of the examples.

# isort: split
import campaign_cases
import campaign_report
import campaign_runs
import common
import torch
import torch.distributed as dist
from campaign_report import CHECKS, Result
from campaign_runs import Alarm

RIVALS = ["checkpointing", "sdcguard"]
FIRST_GEMM_SEED = 5001
GEMM_FAULTS: dict[str, dict[str, dict[str, Any]]] = {
    "once": {
        effect: {"effect": effect, "max_strikes": 1}
        for effect in ("low_mantissa_bit", "high_mantissa_bit", "sign_bit", "zero")
    },
    "repeats on the same data": campaign_cases.REPEATABLE,
}


def score(group: str, name: str, seed: int, check: str, alarms: list[Alarm]) -> Result:
    """A check has caught a fault if it names the faulty rank, or sees the fault and names none."""
    own = [alarm for alarm in alarms if alarm.check == check]
    if check == "NaN check":  # The first ends the job.
        own = [alarm for alarm in own if alarm.step == min(other.step for other in own)]
    suspects = () if group == "healthy" else (campaign_runs.faulty_rank(seed), None)
    right = [alarm.step for alarm in own if alarm.rank in suspects and alarm.step >= 0]
    return Result(group, name, seed, check, min(right, default=None), len(right) != len(own))


@dataclasses.dataclass(frozen=True)
class Run:
    """One job, and the checks that its alarms are scored for."""

    group: str
    name: str
    seed: int
    checks: list[str]
    alarms: Callable[[torch.device], list[Alarm]]


def in_training(seeds: int) -> Iterator[Run]:
    """Every fault runs once before any repeats, so a campaign that is cut short has all rows."""
    cases = sorted(campaign_cases.training_cases(seeds), key=lambda case: case.repeat)
    for setup in ("default", *RIVALS):
        checks = [c for c in CHECKS if c not in RIVALS] if setup == "default" else [setup]
        for case in cases:
            if setup == "default" or case.with_rivals:
                train = functools.partial(campaign_runs.train, case, setup)
                yield Run(case.group, case.name, case.seed, checks, train)


def in_gemms() -> Iterator[Run]:
    seeds = itertools.count(FIRST_GEMM_SEED)
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for (sort, faults), depth in itertools.product(GEMM_FAULTS.items(), (128, 4096, 16384)):
        for dtype, (name, fault) in itertools.product(dtypes, faults.items()):
            seed = next(seeds)
            multiply = functools.partial(campaign_runs.multiply, dtype, depth, fault, seed)
            yield Run(f"{sort}, k = {depth:,}", f"{name}, {dtype}", seed, ["recompute"], multiply)


def read(journal: Path) -> list[Result]:
    lines = journal.read_text().splitlines() if journal.exists() else []
    return [Result(**fields) for line in lines for fields in json.loads(line)]


def make_runs(runs: list[Run], journal: Path) -> None:
    done = {(result.group, result.name, result.seed, result.check) for result in read(journal)}
    device = common.join_job()
    campaign_runs.prepare(device)
    dist.barrier()  # All have read the journal before it grows.
    for run in runs:
        if (run.group, run.name, run.seed, run.checks[0]) in done:
            continue
        alarms = run.alarms(device)
        results = [score(run.group, run.name, run.seed, check, alarms) for check in run.checks]
        if dist.get_rank() == 0:
            with journal.open("a") as file:
                print(json.dumps(list(map(dataclasses.asdict, results))), file=file)
    dist.destroy_process_group()


def report(results: list[Result], folder: Path) -> None:
    for are_gemms in (False, True):
        if part := [r for r in results if (r.seed >= FIRST_GEMM_SEED) == are_gemms]:
            print(campaign_report.table(part), campaign_report.misses(part), sep="\n")
    if any(result.group == campaign_cases.STICKY for result in results):
        steps = campaign_runs.FAULTY_STEPS
        campaign_report.plot(results, campaign_cases.STICKY, steps, folder / "campaign.png")


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--out", type=Path, default=Path("build/campaign"))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--only", default="", help="the groups of faults whose name has this text")
    options.add_argument("--report", action="store_true", help="print the runs made so far")
    arguments = options.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    journal = arguments.out / "runs.jsonl"
    if not arguments.report:
        runs = [*in_gemms(), *in_training(arguments.seeds)]
        make_runs([run for run in runs if arguments.only in run.group], journal)
    if os.environ.get("RANK", "0") == "0":
        report(read(journal), arguments.out)


if __name__ == "__main__":
    main()
