"""A GPU's NaN can be replayed, however late the host hears of it."""

import json
from pathlib import Path

import captures
import common
import gpus
import pytest
import torch
import torch.distributed as dist
from jobs import PROGRAM, run, slow
from loops import adam, loss_of
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

NAN_STEP = 7
FACTORY = f"{Path(__file__).with_name('factories.py')}:gpt"


def nan_job(out, reads_loss, last_step):
    """Rank 1's GEMMs make a NaN in one step. Returns the weights with which that step ran."""
    device = common.join_job()
    model = DistributedDataParallel(common.GPT().to(device))
    optimizer = adam(model, fused=True)
    batches = common.Batches(common.TEXT, dist.get_rank(), device)
    inputs = [batches.next() for _ in range(last_step + 1)]
    with sdcwatch.watch(model, optimizer, out=out, verify=0):
        for step, (tokens, targets) in enumerate(inputs):
            if step == NAN_STEP:
                weights = {name: w.detach().clone() for name, w in model.module.named_parameters()}
                torch.cuda._sleep(200_000_000)  # The host queues the update before any scan runs.
                if dist.get_rank() == 1:
                    sdcwatch.faults.inject("gemm", effect="nan", skipped_calls=4, max_strikes=1)
            loss = common.cross_entropy(model(tokens), targets)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if reads_loss:
                loss.item()
    assert model.module.head.weight.isnan().any()
    return {name: weight.cpu().numpy() for name, weight in weights.items()}


@pytest.mark.parametrize(
    ("reads_loss", "last_step"), [(True, NAN_STEP + 4), (False, NAN_STEP + 8), (False, NAN_STEP)]
)
def test_the_capture_has_the_weights_from_before_the_update(
    launch_on_gpus, out, reads_loss, last_step
):
    weights = launch_on_gpus(2, nan_job, out, reads_loss, last_step)[1]

    [path] = [
        p for p in captures.files_in(out) if p.parent.name.startswith(f"step{NAN_STEP}-rank1")
    ]
    manifest, tensors = captures.read(path)
    assert (manifest["missing"], manifest["weights_step"]) == (None, NAN_STEP)
    assert manifest["calls"][-1]["step"] == NAN_STEP and manifest["calls"][-1]["has_own_weights"]
    for name, weight in weights.items():
        assert (tensors[f"model0.{name}"].numpy() == weight).all(), name


def overwriting_job(out, from_step):
    """From that step on it refills one buffer. Returns the tokens of the step that it captures."""
    device = common.join_job()
    model = common.GPT().to(device)
    optimizer = adam(model)
    batches = common.Batches(common.TEXT, 0, device)
    tokens, seen = None, []
    with sdcwatch.watch(model, optimizer, out=out, verify=0) as watcher:
        for step in range(10):
            fresh, targets = batches.next()
            tokens = tokens.copy_(fresh) if step >= from_step else fresh
            seen.append(fresh.cpu().numpy())
            common.cross_entropy(model(tokens), targets).backward()
            if step == 9:
                watcher.capture()
            optimizer.step()
            optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("from_step", [1, 9, 10])
def test_inputs_that_the_job_overwrites_are_never_captured_wrong(launch_on_gpus, out, from_step):
    [seen] = launch_on_gpus(1, overwriting_job, out, from_step)

    manifest, tensors = captures.read(*captures.files_in(out))
    whole = [call for call in manifest["calls"] if not call["missing"]]
    assert [call["step"] for call in whole] == ([7, 9] if from_step == 9 else [7, 8, 9])
    for call in whole:
        assert (tensors[call["inputs"][0]["key"]].numpy() == seen[call["step"]]).all()


def faulty_card_job(out):
    import cudasim

    device = common.join_job()
    model = DistributedDataParallel(common.GPT().to(device))
    optimizer = adam(model, fused=True)
    batches = common.Batches(common.TEXT, dist.get_rank(), device)
    with sdcwatch.watch(model, optimizer, out=out, verify=0):
        for step in range(NAN_STEP + 4):
            if step == NAN_STEP:
                cudasim.set_faults(FAULT)
            loss = loss_of(model, batches)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            loss.item()


# The top bit of the exponent turns a number between 1 and 2 into NaN.
FAULT = "op=gemm,device=1,bit=30,rate=0.002"


@slow
def test_diagnose_names_the_card_that_made_the_nan(launch_on_gpus, out):
    gpus.need(3, simulator=True)
    launch_on_gpus(3, faulty_card_job, out)

    diagnose = (PROGRAM, "diagnose", out, "--factory", FACTORY, "--json")
    found = json.loads(run(*gpus.command(*diagnose, devices=3, faults=[FAULT]), status=1).stdout)

    assert found["verdict"] == "hardware"
    assert {result["rank"] for result in found["results"]} == {1}
