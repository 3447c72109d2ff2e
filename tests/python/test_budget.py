"""How the budget is spent on a CPU. test_gpu_budget.py has the same on a GPU, and its launches."""

import sys
from pathlib import Path

import budget_claims
import budget_jobs
import common
import pytest
import torch
import torch.distributed as dist
from jobs import analyze, assert_clean, dump
from loops import adam, ddp_job, loss_of, start, train
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch

IMPORTS = ("budget_jobs",)
PARTS = {"gradients", "activations", "collectives", "replicas", "verifying", "captures", "other"}


@pytest.mark.parametrize("loop", budget_jobs.LOOPS)
def test_norms_are_the_ranks_own_and_a_sum_of_microbatches_is_read_once(launch, out, loop):
    budget_claims.norms_are_the_ranks_own(launch, out, loop)


def test_samples_are_marked_and_near_the_truth(launch, out):
    budget_claims.samples_are_marked_and_near_the_truth(launch, out)

    assert set(sdcwatch.to_numpy(out)["one_in"]) > {1}


@pytest.mark.parametrize(("loop", "microbatches"), [("no_sync", 1), ("fsdp", 5)])
def test_the_first_rank_with_a_nan_is_named_from_samples(launch, out, loop, microbatches):
    budget_claims.the_first_rank_with_a_nan_is_named(launch, out, loop, microbatches)


def test_a_nan_that_the_sample_missed_is_not_put_down_to_software(launch, out):
    launch(2, budget_jobs.wide, out, 6, "weight_gradient")

    [finding] = analyze(out)["findings"]
    assert (finding["component"], finding["rank"]) == ("unplaced", None)
    assert "were sampled" in finding["detail"]


def small_job(out, settings, steps=20):
    model, optimizer, batches = ddp_job()
    with sdcwatch.watch(model, optimizer, out=out, **settings):
        train(model, optimizer, batches, steps)


def test_the_verdict_says_what_watching_cost(launch, out):
    launch(2, small_job, out, {})

    overhead = assert_clean(out, 20)["overhead"]
    assert overhead["parts"].keys() == PARTS and overhead["device"] == 0
    assert all(part["host"] > 0 for part in overhead["parts"].values())
    assert overhead["share"] == pytest.approx(sum(p["host"] for p in overhead["parts"].values()))
    rows = dump(out, "overhead", rank=overhead["rank"])
    elapsed = sum(row["elapsed_ns"] for row in rows if row["part"] == "other")
    assert overhead["share"] == pytest.approx(sum(row["spent_ns"] for row in rows) / elapsed)
    assert overhead["share"] < 1


def test_a_larger_budget_verifies_more(launch, tmp_path):
    checked = []
    for budget in (0.01, 0.08):
        launch(2, small_job, tmp_path / str(budget), {"budget": budget})
        checked.append(analyze(tmp_path / str(budget))["coverage"]["recompute"]["checked"])

    assert 6 < checked[1] / checked[0] < 14


def test_settings_that_are_given_override_the_budget(launch, out):
    given = {"verify": 1, "scan_bytes_per_step": 1 << 30, "state_bytes_per_step": 1 << 30}
    launch(2, small_job, out, given | {"budget": 0, "log_bytes_per_step": 1 << 20}, 4)

    coverage = assert_clean(out, 4)["coverage"]
    assert coverage["conservation"]["checked"] == 1 and coverage["recompute"]["checked"] > 0.9
    assert [r["step"] for r in dump(out, "replica") if r.get("site") == "head.weight"] == [
        0,
        1,
        2,
        3,
    ]


def uneven_job(out, steps, damaged_step):
    """Rank 0 has more to spend, as with longer sequences, and so its replicas take fewer turns."""
    batches = start()
    model = DistributedDataParallel(common.GPT(width=64, depth=4))
    optimizer = adam(model)
    budget = 0.001 if dist.get_rank() else 0.004
    with sdcwatch.watch(model, optimizer, out=out, budget=budget, log_bytes_per_step=1024):
        for step in range(steps):
            if (step, dist.get_rank()) == (damaged_step, 1):
                model.module.head.weight.data[0, 0] += 1e-6
            loss_of(model, batches).backward()
            optimizer.step()
            optimizer.zero_grad()


def test_replicas_are_cleared_within_a_round_of_turns_though_ranks_plan_other_turns(launch, out):
    launch(2, uneven_job, out, 100, None)

    folds = [sum("fold" in row for row in dump(out, "replica", rank=rank)) for rank in range(2)]
    assert folds[0] >= 2 * folds[1] > 0
    assert assert_clean(out, 100)["last_clean_step"] >= 100 - 64


def test_a_replica_that_differs_is_found_on_its_next_turn_though_ranks_plan_other_turns(
    launch, out
):
    launch(2, uneven_job, out, 80, 10)

    [finding] = analyze(out)["findings"]
    assert (finding["check"], finding["grade"]) == ("replica", "proof")
    assert 10 <= finding["first_step"] < 10 + 64 and analyze(out)["last_clean_step"] < 10


class Checkpointed(common.Block):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def checkpointed_job(out):
    batches = start()
    model = common.GPT(depth=8)
    for block in model.blocks:
        block.__class__ = Checkpointed
    optimizer = adam(model)
    with sdcwatch.watch(model, optimizer, out=out, budget=0.001, verify=0):
        train(model, optimizer, batches, 20)


def test_checkpointed_layers_take_turns_and_coverage_says_so(launch, out):
    launch(1, checkpointed_job, out)

    coverage = analyze(out)["coverage"]["checkpointing"]
    assert coverage["reachable"] == 1 and 0.1 < coverage["checked"] < 0.7


def frames_of_ours(out, depth):
    """How many of the package's Python functions run in a forward pass."""
    batches = start()
    model = common.GPT(depth=depth)
    optimizer = adam(model)
    package, frames = str(Path(sdcwatch.__file__).parent), []

    def note(frame, event, _argument):
        if event == "call" and frame.f_code.co_filename.startswith(package):
            frames.append(frame.f_code.co_name)

    stranger = torch.nn.Linear(2, 2)
    with sdcwatch.watch(model, optimizer, out=out):
        train(model, optimizer, batches, 1)
        sys.setprofile(note)
        loss_of(model, batches)
        with torch.no_grad():
            for _ in range(depth):
                stranger(torch.ones(2))
        sys.setprofile(None)
    return frames


def test_only_the_models_own_call_runs_python_of_ours(launch, tmp_path):
    [shallow], [deep] = (launch(1, frames_of_ours, tmp_path / str(n), n) for n in (1, 8))

    assert shallow == deep and "__get__" not in deep and "mode_hook" in deep
