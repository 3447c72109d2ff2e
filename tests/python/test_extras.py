"""Tables, exact divergence and clipping."""

import math

import common
import numpy as np
import pytest
import torch
import torch.distributed as dist
from claims import sites
from jobs import analyze, assert_clean
from loops import adam, ddp_job, loss_of, start, train
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import sdcwatch


def observed():
    model, optimizer, batches = ddp_job()
    outputs, gradients, losses = [], [], []
    model.module.blocks[1].register_forward_hook(
        lambda *call: outputs.append(call[2].detach().numpy())
    )
    model.module.head.weight.register_hook(
        lambda g: gradients.append(np.linalg.norm(g.double().numpy()))
    )
    watcher = sdcwatch.watch(model, optimizer, log_bytes_per_step=1 << 20)
    for _ in range(3):
        loss = loss_of(model, batches) - 10
        watcher.record_loss(loss)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
    return (
        [np.histogram(np.abs(x), sdcwatch.Summary.bin_edges())[0].tolist() for x in outputs],
        gradients,
        losses,
    )


def test_the_tables_hold_what_the_job_saw(launch, out):
    pytest.importorskip("pandas")
    histograms, gradients, losses = launch(2, observed, env={"SDCWATCH_OUT": out})[1]

    frame = sdcwatch.to_pandas(out).query("rank == 1")
    array = sdcwatch.to_numpy(out, rank=1)

    assert len(frame) == len(array) and list(frame.columns) == list(array.dtype.names)
    head = frame.query("kind == 'gradient' and site == 'head.weight'")
    assert list(head.step) == [0, 1, 2] and list(head.l2_norm) == pytest.approx(gradients)
    assert array[array["site"] == "blocks.1"]["histogram"].tolist() == histograms
    assert array[array["kind"] == "loss"]["value"].tolist() == losses


def test_tensorboard_reads_back_what_the_job_saw(launch, out, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    histograms, gradients, losses = launch(2, observed, env={"SDCWATCH_OUT": out})[1]

    sdcwatch.to_tensorboard(out, tmp_path / "board")

    events = reader.EventAccumulator(
        str(tmp_path / "board/rank1"), {"scalars": 0, "histograms": 0}
    ).Reload()
    assert [e.value for e in events.Scalars("gradient_norm/head.weight")] == pytest.approx(
        gradients
    )
    assert [(e.step, e.value) for e in events.Scalars("loss")] == list(enumerate(losses))
    last = events.Histograms("log2_magnitude/blocks.1")[-1].histogram_value
    edges = sdcwatch.Summary.bin_edges()
    expected = {edges[b + 1]: n for b, n in enumerate(histograms[-1]) if n}
    assert {
        2**limit: n for limit, n in zip(last.bucket_limit, last.bucket, strict=True) if n
    } == expected


def test_a_folder_without_evidence_is_an_error_that_says_so(out):
    with pytest.raises(sdcwatch.Error, match="evidence does not exist"):
        sdcwatch.to_numpy(out)


def diverged(layout):
    if layout == "ddp":
        model, optimizer, batches = ddp_job()
        gpt = model.module
    else:
        batches = start()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = gpt = fully_shard(common.GPT(), mesh=mesh if layout == "hsdp" else mesh["shard"])
        optimizer = adam(model)
    with sdcwatch.watch(model, optimizer):
        train(model, optimizer, batches, 2)
        local = {n: getattr(p.data, "_local_tensor", p.data) for n, p in gpt.named_parameters()}
        local["head.weight"][0, :2] = 1
        local["norm.bias"][0] = math.nan
        if dist.get_rank() == 3:
            local["head.weight"][0, :2] += torch.tensor([3, -4]) * 2.0**-20
            local["norm.weight"][0] = math.nan
        return sdcwatch.replica_divergence(model)


@pytest.mark.parametrize(
    ("layout", "aware"), [("ddp", {0, 1, 2, 3}), ("hsdp", {1, 3}), ("fsdp", set())]
)
def test_replica_divergence_is_exact(launch, out, layout, aware):
    results = launch(4, diverged, layout, env={"SDCWATCH_OUT": out})

    for rank, distances in enumerate(results):
        assert len(distances) == (0 if layout == "fsdp" else len(list(common.GPT().parameters())))
        expected = {"head.weight": 5 * 2.0**-20, "norm.weight": math.inf} if rank in aware else {}
        assert {name: d for name, d in distances.items() if d != 0} == expected
    assert_clean(out, 2)


def with_gradients(*gradients):
    parameters = [nn.Parameter(torch.zeros(g.shape, dtype=g.dtype)) for g in gradients]
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient.clone()
    return [*parameters, nn.Parameter(torch.ones(1))]


@pytest.mark.parametrize("norm_type", [2, math.inf])
@pytest.mark.parametrize("odd", [1.0, math.inf, math.nan])
def test_clipping_does_what_torchs_does(norm_type, odd):
    gradients = torch.randn(300, 7), torch.randn(5, 3).T, torch.tensor([odd, 2.0])
    ours, torchs = with_gradients(*gradients), with_gradients(*gradients)

    norm = sdcwatch.clip_grad_norm_(iter(ours), 0.5, norm_type)

    expected = nn.utils.clip_grad_norm_(torchs, 0.5, norm_type)
    torch.testing.assert_close(
        [norm, *(p.grad for p in ours)], [expected, *(p.grad for p in torchs)], equal_nan=True
    )


def test_clipping_finds_a_norm_whose_square_overflows_and_can_refuse_nan():
    assert sdcwatch.clip_grad_norm_(with_gradients(torch.full((4,), 1e30)), 1) == pytest.approx(
        2e30
    )
    assert sdcwatch.clip_grad_norm_([], 1) == 0
    with pytest.raises(RuntimeError, match="norm is nan"):
        sdcwatch.clip_grad_norm_(
            with_gradients(torch.tensor([math.nan])), 1, error_if_nonfinite=True
        )


def clipped(layout, faulty=False):
    if layout == "ddp":
        model, optimizer, batches = ddp_job()
    else:
        batches = start()
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = fully_shard(common.GPT(), mesh=mesh)
        optimizer = adam(model)
    sdcwatch.watch(model, optimizer, log_bytes_per_step=1 << 20)
    for step in range(6):
        loss_of(model, batches).backward()
        if faulty and step == 2 and dist.get_rank() == 1:
            sdcwatch.faults.corrupt(model.module.head.weight.grad)
        if step < 3:
            whole = [
                p.grad if layout == "ddp" else p.grad.full_tensor() for p in model.parameters()
            ]
            expected = math.sqrt(sum(g.double().square().sum() for g in whole))
            assert sdcwatch.clip_grad_norm_(model.parameters(), 0.1) == pytest.approx(
                expected, rel=1e-6
            )
        optimizer.step()
        optimizer.zero_grad()
    return [sdcwatch.scan(p).digest for p in model.parameters()]


@pytest.mark.parametrize("layout", ["ddp", "hsdp"])
def test_clipping_gives_the_same_bits_with_and_without_a_watcher(launch, out, layout):
    unwatched = launch(4, clipped, layout, env={"SDCWATCH_DISABLE": 1})

    assert launch(4, clipped, layout, env={"SDCWATCH_OUT": out}) == unwatched
    assert assert_clean(out, 6)["last_clean_step"] == 5
    assert ("head.weight:grad" in sites(out, "replica")) == (layout == "ddp")


def norms_of_channels_last():
    start()
    model = nn.parallel.DistributedDataParallel(
        nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
    )
    sdcwatch.watch(model)
    norms = []
    for _ in range(40):
        model(torch.randn(1, 32, 4, 4)).square().sum().backward()
        norms.append(sdcwatch.clip_grad_norm_(model.parameters(), 1).item())
    return norms


def test_clipping_sums_in_one_order_whatever_the_memory_format(launch, out):
    unwatched = launch(2, norms_of_channels_last, env={"SDCWATCH_DISABLE": 1})

    assert launch(2, norms_of_channels_last, env={"SDCWATCH_OUT": out}) == unwatched


def test_the_clipping_pass_proves_a_reduced_gradient_wrong(launch, out):
    launch(4, clipped, "ddp", True, env={"SDCWATCH_OUT": out})

    [finding] = analyze(out)["findings"]
    assert (finding["component"], finding["rank"], finding["first_step"]) == ("gpu", 1, 2)
