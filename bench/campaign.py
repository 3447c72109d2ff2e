"""Which check catches which fault: in real training, and in single GEMMs of real depths.

torchrun --standalone --nproc-per-node 3 bench/campaign.py [--out DIR] [--seeds N] [--only TEXT]

docs/campaign.md has the method and the results.
"""

import argparse
import dataclasses
import itertools
import json
from collections.abc import Iterator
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

RIVALS = ["checksums", "checkpointing", "sdcguard"]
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


def in_training(seeds: int, only: str, device: torch.device) -> Iterator[Result]:
    for case in campaign_cases.training_cases(seeds):
        if only in case.group:
            setups = ["default", *RIVALS * case.with_rivals]
            alarms = [a for setup in setups for a in campaign_runs.train(case, setup, device)]
            for check in CHECKS:
                if case.with_rivals or check not in RIVALS:
                    yield score(case.group, case.name, case.seed, check, alarms)


def in_gemms(only: str, device: torch.device) -> Iterator[Result]:
    seed = 5000
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    for (sort, faults), depth in itertools.product(GEMM_FAULTS.items(), (128, 4096, 16384)):
        group = f"{sort}, k = {depth:,}"
        for dtype, (name, fault) in itertools.product(dtypes, faults.items()):
            seed += 1
            for check in ("recompute", "checksums") if only in group else ():
                alarms = campaign_runs.multiply(
                    dtype, depth, fault, seed, check == "checksums", device
                )
                yield score(group, f"{name}, {dtype}", seed, check, alarms)


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--out", type=Path, default=Path("build/campaign"))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--only", default="", help="the groups of faults whose name has this text")
    arguments = options.parse_args()
    device = common.join_job()
    campaign_runs.prepare(device)
    parts = {
        "training": in_training(arguments.seeds, arguments.only, device),
        "gemms": in_gemms(arguments.only, device),
    }
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part, runs in parts.items():
        results = list(runs)
        if dist.get_rank() != 0 or not results:
            continue
        (arguments.out / f"{part}.json").write_text(
            json.dumps(list(map(dataclasses.asdict, results)))
        )
        print(campaign_report.table(results), campaign_report.misses(results), sep="\n", flush=True)
        if any(result.group == campaign_cases.STICKY for result in results):
            campaign_report.plot(
                results,
                campaign_cases.STICKY,
                campaign_runs.FAULTY_STEPS,
                arguments.out / "campaign.png",
            )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
