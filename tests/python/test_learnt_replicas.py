"""Jobs in which only some weights are replicas, or only for a time."""

import pytest
import torch
import torch.distributed as dist
from jobs import analyze, assert_clean, blamed, watch_automatically
from loops import adam, start
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

STEPS = 12


def begin():
    """Ranks make the same weights, and then draw data of their own."""
    watch_automatically()
    start()
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    torch.manual_seed(1 + dist.get_rank())
    return model


def backward(model):
    model.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()


def with_an_expert(is_struck=False):
    model = begin()
    optimizer = adam(model)
    for step in range(STEPS):
        backward(model)
        for weight in model[0].parameters():
            dist.all_reduce(weight.grad)
        if is_struck and (step, dist.get_rank()) == (6, 1):
            sdcwatch.faults.corrupt(model[0].weight, effect="sign_bit")
        optimizer.step()


def diloco(inner_steps):
    model = begin()
    inner, outer = adam(model), torch.optim.SGD(model.parameters(), 0.7, momentum=0.9)
    for _ in range(STEPS // inner_steps):
        anchors = [weight.detach().clone() for weight in model.parameters()]
        for _ in range(inner_steps):
            backward(model)
            inner.step()
        for weight, anchor in zip(model.parameters(), anchors, strict=True):
            weight.grad = anchor - weight.data
            dist.all_reduce(weight.grad)
            weight.data.copy_(anchor)
        outer.step()


def pipeline():
    stage = begin()
    optimizer, rank = adam(stage), dist.get_rank()
    for _ in range(STEPS):
        x, gradient = torch.randn(16, 8, requires_grad=True), torch.randn(16, 8)
        if rank > 0:
            dist.recv(x.data, rank - 1)
        y = stage(x)
        if rank < 2:
            dist.send(y.detach(), rank + 1)
            dist.recv(gradient, rank + 1)
        y.backward(gradient)
        if rank > 0:
            dist.send(x.grad, rank - 1)
        optimizer.step()
        optimizer.zero_grad()


def trials():
    begin()
    for width in (8, 16):
        model = DistributedDataParallel(nn.Sequential(nn.Linear(8, width), nn.Linear(width, 8)))
        optimizer = adam(model)
        for _ in range(STEPS // 2):
            backward(model)
            optimizer.step()


@pytest.mark.parametrize(
    "job", [(with_an_expert,), (diloco, 1), (pipeline,), (trials,)], ids=lambda job: job[0].__name__
)
def test_a_healthy_job_is_clean_to_its_last_step(launch, out, job):
    launch(3, *job, env={"SDCWATCH_OUT": out})

    assert assert_clean(out, STEPS)["last_clean_step"] == STEPS - 1


def test_diloco_with_several_inner_steps_is_clean(launch, out):
    launch(3, diloco, 4, env={"SDCWATCH_OUT": out})

    verdict = analyze(out)
    assert (verdict["verdict"], verdict["last_clean_step"]) == ("clean", verdict["steps"] - 1)


def test_the_shared_weight_beside_an_expert_is_still_compared(launch, out):
    launch(3, with_an_expert, True, env={"SDCWATCH_OUT": out})

    assert blamed(out) == [("proof", "gpu", 1, 6, "0.weight")]
