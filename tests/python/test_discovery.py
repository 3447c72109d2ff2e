"""Jobs whose models, optimizers and replicas are hard to tell."""

import multiprocessing
import os

import common
import pytest
import torch
import torch.distributed as dist
from claims import sites
from jobs import analyze, assert_clean, blamed, dump, slow, watch_automatically
from loops import adam, ddp_job, loss_of, start, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleavedZeroBubble
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

IMPORTS = ("warm_compiler",)


@pytest.fixture
def judge(launch, out):
    def run(job, *arguments, ranks=3):
        launch(
            ranks,
            job,
            *arguments,
            env={"SDCWATCH_OUT": out, "SDCWATCH_LOG_BYTES_PER_STEP": 1 << 20},
        )
        return analyze(out)

    return run


def damage(weight):
    if dist.get_rank() == 1:
        sdcwatch.faults.corrupt(weight)


def second_phase():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    optimizer = adam(model)
    train(model, optimizer, batches, 3)
    damage(model.module.norm.bias)
    train(model, optimizer, batches, 2)


def test_an_optimizer_that_replaces_the_given_one_is_followed(judge, out):
    assert judge(second_phase)["steps"] == 7
    assert blamed(out) == [("proof", "gpu", 1, 5, "norm.bias")]


def updates_by_hand():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    for _ in range(4):
        loss_of(model, batches).backward()


def test_training_that_goes_on_without_steps_is_a_gap(judge):
    assert ["no optimizer" in gap["detail"] for gap in judge(updates_by_hand)["gaps"]] == [True]


def average(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)


def gan():
    watch_automatically()
    start()
    maker, critic = nn.Linear(8, 8), nn.Linear(8, 8)
    optimizers = adam(maker), adam(critic)
    for step in range(5):
        critic.requires_grad_(False)
        critic(maker(torch.randn(4, 8))).sum().backward()
        average(maker)
        optimizers[0].step()
        critic.requires_grad_(True)
        critic(torch.randn(4, 8)).sum().backward()
        average(critic)
        if step == 3:
            damage(critic.bias)
        optimizers[1].step()


def test_a_model_that_is_first_called_while_frozen_is_watched(judge, out):
    assert judge(gan)["steps"] == 5
    assert blamed(out) == [("proof", "gpu", 1, 3, "Linear#1.bias")]


def own_head(automatic, classes):
    """Each rank has a shard of a classifier, beside a replicated backbone."""
    if automatic:
        watch_automatically()
    backbone, _, batches = ddp_job()
    torch.manual_seed(dist.get_rank())
    head = nn.Linear(256, classes) if classes > 1 else nn.PReLU(init=dist.get_rank() / 8)
    optimizer = torch.optim.AdamW([*backbone.parameters(), *head.parameters()])
    if not automatic:
        sdcwatch.watch([backbone, head], optimizer)
    for _ in range(4):
        head(backbone(batches.next()[0])).square().mean().backward()
        optimizer.step()


@pytest.mark.parametrize(("automatic", "classes"), [(False, 5), (True, 5), (True, 1)])
def test_a_bare_model_is_no_replica_through_anothers_all_reduces(judge, out, automatic, classes):
    assert judge(own_head, automatic, classes)["verdict"] == "clean"
    assert any("#1.weight" in site for site in sites(out, "gradient") - sites(out, "replica"))


def probing():
    watch_automatically()
    model, optimizer, batches = ddp_job()
    for _ in range(2):
        train(model, optimizer, batches, 3)
        if dist.get_rank() == 0:
            probe = nn.Linear(4, 1)
            fitter = torch.optim.SGD(probe.parameters(), lr=0.5)
            for _ in range(4):
                probe(torch.randn(2, 4)).sum().backward()
                fitter.step()
    train(model, optimizer, batches, 1)


def test_a_probe_that_one_rank_trains_shifts_no_step(judge, out):
    judge(probing)

    assert assert_clean(out, 7)["last_clean_step"] == 6


class Container(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        parameters = list(parameters)
        self.parts = [torch.optim.AdamW(parameters[i::2], lr) for i in range(2)]
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for part in self.parts:
            part.step()


def nested(kind):
    watch_automatically()
    batches = start()
    model = DistributedDataParallel(common.GPT())
    extra = (torch.optim.AdamW,) if kind is ZeroRedundancyOptimizer else ()
    train(model, kind(model.parameters(), *extra, lr=1e-3), batches, 4)


@pytest.mark.parametrize("kind", [Container, ZeroRedundancyOptimizer])
def test_optimizers_inside_another_are_not_waited_for(judge, out, kind):
    judge(nested, kind)

    assert assert_clean(out, 4)["last_clean_step"] == 3
    assert [row["step"] for row in dump(out, "gradient") if row["site"] == "head.weight"] == [
        0,
        1,
        2,
        3,
    ]


def only_compiled():
    watch_automatically()
    start()
    model = nn.Linear(8, 8)
    optimizer = adam(model)
    loss = torch.compile(lambda x: model(x).square().sum(), backend="eager")
    for _ in range(4):
        loss(torch.randn(2, 8)).backward()
        average(model)
        optimizer.step()


def test_weights_whose_module_is_never_seen_are_watched_by_number(judge, out):
    assert ["activations" in gap["detail"] for gap in judge(only_compiled)["gaps"]] == [True]
    assert {"parameter0", "parameter1"} <= sites(out, "gradient") & sites(out, "replica")


def half_compiled():
    backbone, _, batches = ddp_job()
    head = nn.Linear(256, 5)
    optimizers = [adam(head), adam(backbone)]
    sdcwatch.watch([backbone, head], optimizers)
    loss = torch.compile(lambda x: head(x).square().mean(), backend="eager")
    for _ in range(3):
        loss(backbone(batches.next()[0])).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def test_a_second_model_inside_a_compiled_function_has_its_gradients_watched(judge, out):
    assert judge(half_compiled, ranks=2)["findings"] == []
    assert "Linear#1.weight" in sites(out, "gradient")


class OfModel(torch.optim.SGD):
    def step(self, model):
        assert isinstance(model, nn.Module)
        super().step()


def test_a_callable_that_an_optimizer_takes_is_not_always_a_closure(out):
    model = nn.Linear(2, 2)
    with sdcwatch.watch(model, optimizer := OfModel(model.parameters()), out=out):
        model(torch.ones(2)).sum().backward()
        optimizer.step(model)

    assert [row["step"] for row in dump(out, "step")] == [0]


def local_sgd():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 2)
    with model.no_sync():
        train(model, optimizer, batches, 2)


def local_sgd_that_clips():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    for _ in range(3):
        with model.no_sync():
            loss_of(model, batches).backward()
        sdcwatch.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    train(model, optimizer, batches, 1)


@pytest.mark.parametrize("job", [local_sgd, local_sgd_that_clips])
def test_local_sgd_is_a_gap_and_no_fault(judge, job):
    verdict = judge(job)

    assert verdict["findings"] == [] and ["no_sync" in g["detail"] for g in verdict["gaps"]] == [
        True
    ]


def sequence_parallel():
    start()
    model = nn.Sequential(nn.LayerNorm(8))
    parallelize_module(model, init_device_mesh("cpu", (3,)), {"0": SequenceParallel()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    sdcwatch.watch(model, optimizer)
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        model(torch.randn(2, 3, 8)).to_local().sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def test_state_that_is_a_partial_sum_is_no_replica(judge, out):
    assert judge(sequence_parallel)["verdict"] == "clean"
    assert "0.weight" in sites(out, "replica")


def zero_bubble():
    start()
    rank = dist.get_rank()
    torch.manual_seed(rank)
    torch.use_deterministic_algorithms(True)  # The memory that shapes are inferred on is then NaN.
    parts = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    stages = [
        PipelineStage(part, rank + 2 * i, 4, torch.device("cpu")) for i, part in enumerate(parts)
    ]
    schedule = ScheduleInterleavedZeroBubble(stages, 4, nn.functional.mse_loss)
    optimizer = torch.optim.AdamW([p for part in parts for p in part.parameters()])
    sdcwatch.watch(parts, optimizer)
    for _ in range(4):
        data = torch.randn(16, 8)
        schedule.step(data) if rank == 0 else schedule.step(target=data)
        optimizer.step()


def test_a_zero_bubble_pipeline_has_gradients_and_no_replicas(judge, out):
    verdict = judge(zero_bubble, ranks=2)

    assert verdict["findings"] == [] and verdict["coverage"]["conservation"]["checked"] > 0.9
    assert {"0.weight", "Sequential#1.0.weight"} <= sites(out, "gradient", rank=1)
    assert sites(out, "replica") == set() and not (out / "captures").exists()


def with_the_head_in_the_loss(evaluates):
    """As in torchtitan, the loss runs the model's last layer and that layer's backward pass."""
    watch_automatically()
    start()
    torch.use_deterministic_algorithms(True)
    part, head = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.Linear(8, 8)
    pipeline, last_stages = dist.new_subgroups(2)[0], dist.new_group([1, 3])

    def chunked_loss(hidden, target):
        detached = hidden.detach().requires_grad_()
        loss = nn.functional.mse_loss(head(detached), target)
        if not torch.is_grad_enabled():
            return loss
        head.zero_grad()  # Of the garbage, too.
        loss.backward()
        dist.all_reduce(detached.grad, group=last_stages)
        return (hidden * detached.grad).sum()

    is_last = dist.get_rank() % 2
    stage = PipelineStage(part, is_last, 2, torch.device("cpu"), group=pipeline)
    schedule = ScheduleGPipe(stage, 2, chunked_loss)
    optimizer = torch.optim.SGD([*part.parameters(), *head.parameters()], lr=0)
    data = torch.ones(16, 8)
    for step in range(3):
        for run in (schedule.eval, schedule.step) if evaluates and step == 2 else (schedule.step,):
            run(target=data) if is_last else run(data)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("evaluates", [pytest.param(False, marks=slow), True])
def test_what_a_pipelines_loss_computes_on_garbage_is_not_recorded(judge, out, evaluates):
    assert judge(with_the_head_in_the_loss, evaluates, ranks=4)["findings"] == []

    rows = dump(out, "gradient", "activation", "input", rank=1)
    assert rows and not any(row.get("nan_count") for row in rows)


def compiled_with_scaler():
    model, optimizer, batches = ddp_job()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    sdcwatch.watch(model, optimizer)

    @torch.compile(backend="eager")
    def update(loss):
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(3):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batches, size=1)
        update(loss)
        optimizer.zero_grad()
    counters = torch._dynamo.utils.counters
    return (
        scaler.get_scale(),
        sum(counters["graph_break"].values()),
        counters["stats"]["unique_graphs"],
    )


def test_a_compiled_scaler_has_no_new_graph_break_and_its_overflows_are_routine(launch, out):
    unwatched = launch(2, compiled_with_scaler, env={"SDCWATCH_DISABLE": 1})

    assert launch(2, compiled_with_scaler, env={"SDCWATCH_OUT": out}) == unwatched
    assert unwatched[0][0] < 2**26 and assert_clean(out, 3)


def be_rank(rank):
    os.environ |= {"RANK": str(rank), "WORLD_SIZE": "2"}
    model, optimizer, batches = ddp_job()
    train(model, optimizer, batches, 3)


def parent_trains_first():
    watch_automatically()
    model = nn.Linear(2, 2)
    optimizer = adam(model)
    model(torch.ones(2))
    ranks = [
        multiprocessing.get_context("fork").Process(target=be_rank, args=(r,)) for r in range(2)
    ]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return optimizer


def test_ranks_that_a_watched_process_starts_are_watched(judge):
    verdict = judge(parent_trains_first, ranks=1)

    assert (verdict["ranks"], verdict["steps"], verdict["last_clean_step"]) == (2, 3, 2)
    assert verdict["coverage"]["conservation"]["checked"] == 1


def copied_without_waiting():
    start()
    model = nn.Linear(8, 8, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    sdcwatch.watch(model, optimizer)
    for step in range(4):
        model(torch.ones(2, 8)).sum().backward()
        bucket = model.weight.grad.clone()
        dist.all_reduce(bucket, async_op=True)
        dist.barrier()
        dist.all_reduce(torch.ones(64))
        if step == 2 and dist.get_rank() == 1:
            sdcwatch.faults.corrupt(bucket, effect="sign_bit")
        model.weight.grad = bucket.clone()
        del bucket
        optimizer.step()
        optimizer.zero_grad()


def test_a_gpu_is_not_charged_for_what_it_may_have_received_unchecked(judge, out):
    judge(copied_without_waiting)

    assert blamed(out) == [("proof", "unplaced", 1, 2, "weight")]
