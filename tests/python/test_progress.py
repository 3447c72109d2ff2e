"""Real jobs that are slow, stuck or dead."""

import datetime
import os
import signal
import time

import common
import pytest
import torch
import torch.distributed as dist
from jobs import analyze, dump, run
from loops import adam, loss_of, start, train
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

ODD = 1


def job(out, layout="ddp", timeout=None):
    os.environ["SDCWATCH_NODE_ID"] = f"n{os.environ['RANK']}"
    batches = start()
    group = dist.new_group(timeout=datetime.timedelta(seconds=timeout)) if timeout else None
    model = common.GPT()
    if layout == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    else:
        for block in [*model.blocks, model]:
            fully_shard(block)
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer, out=out, verify=0)
    return model, optimizer, batches


def slowed(out, layout, cause):
    model, optimizer, batches = job(out, layout)
    is_odd = dist.get_rank() == ODD
    # Sleeping stands in for a GPU's work, which no busy neighbour slows.
    block = getattr(model, "module", model).blocks[-1]
    block.register_forward_hook(lambda *_: time.sleep(0.1 if is_odd and cause != "data" else 0.05))
    for _ in range(50):
        time.sleep(0.05 if is_odd and cause == "data" else 0)
        loss_of(model, batches, 8 if is_odd and cause == "work" else 4).backward()
        optimizer.step()
        optimizer.zero_grad()


def found(out):
    return [(f["kind"], f["component"], f["rank"]) for f in analyze(out)["findings"]]


@pytest.mark.parametrize(
    ("layout", "cause", "blamed"),
    [
        ("ddp", "model", [("slow", "gpu", ODD)]),
        ("fsdp", "model", [("slow", "gpu", ODD)]),
        ("ddp", "data", [("slow", "node", ODD)]),
        ("ddp", "work", []),
    ],
)
def test_a_slow_rank_is_named_unless_it_has_more_work(launch, out, layout, cause, blamed):
    launch(3, slowed, out, layout, cause)

    assert found(out) == blamed
    assert analyze(out)["last_clean_step"] == 49


def troubled(out, trouble, steps):
    """The odd rank is a child of its process, so that its death does not end the others."""
    is_odd = int(os.environ["RANK"]) == ODD
    if child := os.fork():
        _, status = os.waitpid(child, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            time.sleep(8)
            os.kill(child, signal.SIGKILL)
        return
    try:
        model, optimizer, batches = job(out, timeout=5)
        train(model, optimizer, batches, steps)
        with model.no_sync():
            loss_of(model, batches).backward()
        dist.barrier()
        values = torch.ones(64)
        if trouble == "size":
            dist.all_reduce(values[: 32 if is_odd else 64], group=model.process_group)
        elif is_odd and trouble == "barrier":
            dist.barrier(model.process_group)
        elif is_odd and trouble == "sleep":
            time.sleep(8)
            os.kill(os.getpid(), signal.SIGTERM)  # As its launcher would.
        elif is_odd:
            os.kill(os.getpid(), getattr(signal, trouble))
        else:
            train(model, optimizer, batches, 1)
    finally:
        sdcwatch._runtime.session._close_current()
        os._exit(0)


@pytest.mark.parametrize(
    ("trouble", "steps", "component", "words"),
    [
        ("SIGSTOP", 3, "node", "fell silent"),
        ("SIGKILL", 0, "node", "fell silent"),
        ("SIGABRT", 3, "unplaced", "aborted before"),
        ("sleep", 0, "unplaced", "never entered it"),
        ("barrier", 3, "software", "rank 1 entered barrier"),
        ("size", 0, "software", "rank 1 entered all_reduce of 32 fp32"),
    ],
)
def test_the_rank_behind_a_hang_is_named(launch, out, trouble, steps, component, words):
    launch(3, troubled, out, trouble, steps)

    assert found(out) == [("hang", component, ODD)]
    [finding] = analyze(out)["findings"]
    assert words in finding["detail"]
    assert finding["first_step"] == steps


SCRIPT = """
import os, signal, sys, time, torch, sdcwatch
import torch.distributed as dist
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
sdcwatch.watch(model, torch.optim.SGD(model.parameters()), out=sys.argv[1])
model(torch.ones(8))
dist.barrier()
time.sleep(0.5)
if dist.get_rank() == 1:
    os.kill(os.getpid(), signal.SIGKILL)
time.sleep(100)
"""


def test_the_rank_that_died_first_is_told_from_those_that_torchrun_then_ends(out, tmp_path):
    (tmp_path / "job.py").write_text(SCRIPT)

    result = run(
        "torchrun", "--standalone", "--nproc-per-node", 2, tmp_path / "job.py", out, status=1
    )

    assert found(out) == [("hang", "node", 1)]
    assert dump(out, "pulse")[-1]["ending"] == "terminated"
    assert "SIGKILL" in result.stderr
