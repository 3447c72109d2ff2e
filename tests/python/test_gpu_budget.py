"""What watching adds on a GPU, and that scans which wait for a launch read the right bytes."""

import json
import sys

import budget_claims
import budget_jobs
import gpus
import pytest
from jobs import ROOT, analyze, run, slow

QUICK = ("no_sync", "reduced_in_a_hook", "ddp_reduces_each", "fsdp")


@pytest.mark.parametrize(
    "loop",
    [each if each in QUICK else pytest.param(each, marks=slow) for each in budget_jobs.LOOPS],
)
def test_norms_are_the_ranks_own_and_a_sum_of_microbatches_is_read_once(launch_on_gpus, out, loop):
    budget_claims.norms_are_the_ranks_own(launch_on_gpus, out, loop)

    overhead = analyze(out)["overhead"]
    assert (
        overhead["parts"]["gradients"]["device"] > 0 and overhead["parts"]["gradients"]["host"] > 0
    )
    assert overhead["share"] == max(overhead["device"], overhead["host"])


def test_samples_are_marked_and_near_the_truth(launch_on_gpus, out):
    budget_claims.samples_are_marked_and_near_the_truth(launch_on_gpus, out)


def test_the_first_rank_with_a_nan_is_named_in_a_microbatch_that_is_not_read(launch_on_gpus, out):
    budget_claims.the_first_rank_with_a_nan_is_named(launch_on_gpus, out, "fsdp", 5)


@pytest.mark.parametrize(
    ("layout", "microbatches"),
    [
        ("ddp", 4),
        ("fsdp", 1),
        pytest.param("ddp", 32, marks=slow),
        pytest.param("fsdp", 32, marks=slow),
    ],
)
def test_a_step_gains_at_most_48_launches_and_no_wait(tmp_path, layout, microbatches):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
    job = (
        ROOT / "bench/budget_rank.py",
        f"small{microbatches}",
        layout,
        4,
        1,
        tmp_path / "evidence",
    )
    run(*gpus.command(*torchrun, *job, devices=2, stats=tmp_path / "stats"))

    with (tmp_path / "stats").open() as lines:
        marks = [json.loads(line) for line in lines if '"type":"mark"' in line]
    steps = {"unwatched": [], "watched": [], "warm-up": []}
    for before, mark in zip(marks, marks[1:], strict=False):
        totals = [
            (
                m["launches"] + m["aten_launches"] + m["api_calls"].get("cudaMemcpyAsync", 0),
                sum(m["blocking_calls"].values()),
            )
            for m in (mark, before)
        ]
        steps[mark["label"]].append((totals[0][0] - totals[1][0], totals[0][1] - totals[1][1]))
    plain_launches, plain_waits = steps["unwatched"][-1]
    assert all(5 < launches - plain_launches <= 48 for launches, _ in steps["watched"])
    assert {waits for _, waits in steps["watched"]} == {plain_waits}
