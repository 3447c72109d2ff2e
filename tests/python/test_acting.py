"""What a job does about a proof, and what an operator can ask of it."""

import pickle
import time

import pytest
import torch
import torch.distributed as dist
from jobs import PROGRAM, analyze, dump, run
from loops import ddp_job, train
from safetensors.torch import save_file
from torch import save

import sdcwatch

MOST_STEPS = 2000


def until_stopped(out, options, each_step):
    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out, **options)
    for step in range(MOST_STEPS):
        try:
            train(model, optimizer, batches, 1)
        except sdcwatch.Stopped as stop:
            dist.barrier()  # It would hang if a rank were still training.
            if options.get("on_fault") == "stop":
                assert_nothing_is_saved(watcher, out)
            return step, stop.code
        each_step(step, watcher, out)
    return None


def break_rank_5(step, _watcher, _out):
    if step == 2 and dist.get_rank() == 5:
        sdcwatch.faults.inject("gemm", max_strikes=1)


def test_eight_ranks_stop_together_on_one_ranks_proof(launch, out):
    results = launch(8, until_stopped, out, {"on_fault": "stop", "verify": 1}, break_rank_5)

    assert len(set(results)) == 1 and results[0][1] == 75
    verdict = analyze(out)
    assert [(f["grade"], f["rank"], f["first_step"]) for f in verdict["findings"]] == [
        ("proof", 5, 3)
    ]
    assert verdict["gaps"] == []


def save_after_a_proof(step, watcher, out):
    if step == 2:
        torch.save("good", out / f"checkpoint{dist.get_rank()}")
        dist.barrier()  # A peer's next step could have its proof before this save.
        if dist.get_rank() == 1:
            sdcwatch.faults.inject("gemm", max_strikes=1)
    if step == 3:
        while watcher.may_checkpoint():
            time.sleep(0.01)
        assert_nothing_is_saved(watcher, out)


def assert_nothing_is_saved(watcher, out):
    assert not watcher.may_checkpoint() and pickle.dumps(torch.ones(1))
    for saver in (save, save_file):
        with pytest.raises(sdcwatch.Stopped):
            saver({"bad": torch.ones(1)}, out / f"checkpoint{dist.get_rank()}")


def test_the_last_good_checkpoint_is_not_overwritten(launch, out):
    assert None not in launch(
        2, until_stopped, out, {"on_fault": "stop", "verify": 1}, save_after_a_proof
    )

    assert [torch.load(path) for path in out.glob("checkpoint?")] == ["good", "good"]


def ask_as_an_operator(step, _watcher, out):
    if step == 3 and dist.get_rank() == 0:
        while run(PROGRAM, "control", out, "--verify", 1, "--stop", status=None).returncode != 0:
            time.sleep(0.1)


def test_an_operator_raises_the_budget_and_stops_the_job(launch, out):
    results = launch(2, until_stopped, out, {"verify": 0}, ask_as_an_operator)

    assert results[0] == results[1] is not None
    last = dump(out, "effort")[-2]
    assert (
        last["picked"] == last["seen"] > 0
        and last["checked"] > 0.9 * last["seen"]
        and last["seconds"] > 0
    )
    assert analyze(out)["verdict"] == "clean"


def with_callback(out):
    proofs = []
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out, verify=1, on_fault=proofs.append)
    train(model, optimizer, batches, 3)
    with sdcwatch.faults.inject("gemm", max_strikes=1):
        while not proofs:
            train(model, optimizer, batches, 1)
    return proofs[0].step, proofs[0].site


def test_a_function_hears_of_its_ranks_proof(launch, out):
    assert launch(1, with_callback, out) == [(3, "aten::addmm #0 in blocks.0")]
