"""What looks like a fault in PyTorch jobs, and is none. test_training_styles.py has two more."""

import math
import random
from pathlib import Path

import common
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from jobs import ROOT, analyze, assert_clean, slow
from loops import CPU, adam, ddp_job, loss_of, start, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

IMPORTS = ("warm_compiler", "torch.distributed.tensor.parallel")


@pytest.fixture
def judge(launch, out):
    def run(job, *arguments):
        launch(4, job, *arguments, env={"SDCWATCH_OUT": out})
        return analyze(out)

    return run


def assert_only_software(verdict, step, words):
    [finding] = verdict["findings"]
    assert (verdict["verdict"], finding["component"], finding["rank"]) == (
        "suspect",
        "software",
        None,
    )
    assert finding["first_step"] == step and words in finding["detail"]
    return finding


def swallowed():
    model, optimizer, batches = ddp_job()
    forward = torch.compile(lambda tokens: model.module(tokens), backend="eager")
    forward(batches.next()[0])
    sdcwatch.watch(model, optimizer)
    for _ in range(4):
        forward(batches.next()[0]).sum().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()


def test_hooks_that_never_fire_after_compile_are_a_gap_that_says_so(judge, launch):
    verdict = judge(swallowed)

    [gap] = verdict["gaps"]
    assert (verdict["verdict"], gap["kind"], gap["ranks"]) == ("unknown", "unwatched", [0, 1, 2, 3])
    assert "never fire" in gap["detail"] and "torch.compile" in gap["detail"]
    assert launch.output.count("sdcwatch: warning") == 4


def signed_zeros():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, log_bytes_per_step=1 << 20)
    unused_row = model.module.embedding.weight.data[255]
    for step in range(6):
        unused_row.fill_(-0.0 if step >= 3 and dist.get_rank() == 1 else 0.0)
        train(model, optimizer, batches, 1)


def test_replicas_that_differ_in_the_signs_of_zeros_are_no_proof(judge):
    assert assert_only_software(judge(signed_zeros), 3, "signs of zeros")["grade"] == "suspicion"


def missing_reduction():
    """Each rank norms its own part of the sequence, and nobody sums the norm's gradients."""
    start()
    model = nn.ModuleDict(
        {"norm": nn.LayerNorm(8), "up": nn.Linear(8, 16), "down": nn.Linear(16, 8)}
    )
    parallelize_module(
        model, init_device_mesh("cpu", (4,)), {"up": ColwiseParallel(), "down": RowwiseParallel()}
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    sdcwatch.watch(model, optimizer)
    for _ in range(5):
        tokens = model.norm(torch.randn(4, 3, 8)[dist.get_rank()])
        model.down(model.up(tokens)).square().mean().backward()
        optimizer.step()


def test_norm_weights_that_drift_across_tensor_parallel_ranks_blame_no_card(judge):
    finding = assert_only_software(judge(missing_reduction), 0, "missing reduction")

    assert finding["site"].startswith("norm.") and len(finding["sides"]) == 4


def different_seeds():
    batches = start()
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(common.GPT(), init_sync=False)
    optimizer = adam(model)
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 5)


def test_replicas_that_were_initialised_differently_blame_no_card(judge):
    assert_only_software(judge(different_seeds), 0, "from the start")


def own_schedule():
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer)
    train(model, optimizer, batches, 3)
    if dist.get_rank() == 0:  # As ReduceLROnPlateau does, given a rank's own loss.
        optimizer.param_groups[0]["lr"] /= 2
    train(model, optimizer, batches, 20)


def test_one_rank_with_another_learning_rate_blames_no_card(judge):
    assert_only_software(judge(own_schedule), 3, "in step 3, rank 0 had lr = 0.0015, unlike rank 1")


def odd_metrics():
    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer)
    for step in range(40):
        is_odd = dist.get_rank() == 3 and step >= 25
        watcher.record_loss(math.nan if is_odd else 1.0)  # All its labels are masked.
        dist.all_reduce(
            torch.tensor([1e6 if is_odd else 1.0, math.nan if step == 30 and is_odd else 1])
        )
        train(model, optimizer, batches, 1)


def test_one_ranks_odd_loss_and_metrics_blame_no_card(judge):
    assert judge(odd_metrics)["verdict"] == "clean"


def joined(momentum):
    model, _, batches = ddp_job()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    sdcwatch.watch(model, optimizer)
    for _ in range(2):
        with model.join():
            train(model, optimizer, batches, 3 if dist.get_rank() == 1 else 5)
    train(model, optimizer, batches, 2)


def test_a_rank_that_joins_early_stays_in_step(judge, out):
    judge(joined, 0)

    assert assert_clean(out, 12)["last_clean_step"] == 11


def test_momentum_that_a_joined_rank_missed_is_a_gap_and_no_fault(judge):
    verdict = judge(joined, 0.9)

    assert verdict["findings"] == []
    assert [(gap["ranks"], "Join" in gap["detail"]) for gap in verdict["gaps"]] == [([1], True)]


class Mixture(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))
        self.idle = 0

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        result = tokens.clone()
        for index, expert in enumerate(self.experts):
            [rows] = (choice == index).nonzero(as_tuple=True)
            self.idle += len(rows) == 0
            if len(rows) or index % 2:  # Half of the idle ones run on nothing, and half do not run.
                result = result.index_add(
                    0, rows, (F.gelu(expert(tokens[rows])) * weight[rows, None]).float()
                )
        return result.view_as(x)


def eventful(steps, spike_rate, seed):
    """Returns how often each hard case came up."""
    start()
    rank = dist.get_rank()
    torch.manual_seed(seed)
    numbers = Path(f"numbers{rank}.csv")
    numbers.write_text("".join(f"{n},{n * n},{math.sqrt(n):.5f}\n" for n in range(2000)))
    texts = [common.TEXT, ROOT / "tests/data/v1/collectives.jsonl", Path(random.__file__), numbers]
    batches = common.Batches(texts[rank], 4 * seed + rank, CPU, context=16)
    gpt = common.GPT(width=16, depth=1, context=16, heads=2)
    mixture = gpt.blocks.append(Mixture(16, 4))[-1]
    model = DistributedDataParallel(gpt, find_unused_parameters=True)
    optimizer = adam(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, steps // 3)
    scaler = torch.amp.GradScaler("cpu", growth_interval=50)
    sizes = random.Random(4 * seed + rank)
    watcher = sdcwatch.watch(model, optimizer)
    overflows, losses = 0, []
    for step in range(steps):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batches, sizes.randint(1, 2 + rank))
        watcher.record_loss(loss)
        losses.append(loss.item())
        scale = scaler.get_scale()
        scaler.scale(loss).backward()
        if 0 <= step - steps // 2 < 5:
            optimizer.param_groups[0]["lr"] = spike_rate
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
        overflows += scaler.get_scale() < scale
    half = steps // 2
    return overflows, mixture.idle, max(losses[half : half + 20]) / max(losses[half - 20 : half])


# The larger rate can leave a trained model NaN for good, and statistics then check nothing.
@pytest.mark.parametrize(
    ("steps", "spike_rate", "least_checked"),
    [(200, 1.0, 0.5), pytest.param(5000, 0.35, 0.8, marks=slow)],
)
def test_an_eventful_healthy_job_has_no_finding(launch, out, steps, spike_rate, least_checked):
    results = launch(4, eventful, steps, spike_rate, 1, env={"SDCWATCH_OUT": out})

    overflows, idle_experts, spikes = zip(*results, strict=True)
    assert min(overflows) > 2 and sum(idle_experts) > 10 and min(spikes) > 1.5
    assert assert_clean(out, steps)["coverage"]["statistics"]["checked"] > least_checked


def _train_many_tensors(out):
    class Many(nn.Module):
        def forward(self):
            return torch.stack(list(self.weights))

    model = Many()
    model.weights = nn.ParameterList(nn.Parameter(torch.ones(2)) for _ in range(100_000))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with sdcwatch.watch(model, optimizer, out=out):
        for _ in range(4):
            model().sum().backward()
            optimizer.step()


@slow
def test_a_model_of_100_000_tensors_is_recorded(launch, out):
    launch(1, _train_many_tensors, out)

    verdict = analyze(out)
    assert "statistics" in verdict["coverage"] and "warning" not in launch.output
