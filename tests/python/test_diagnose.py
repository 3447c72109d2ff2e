"""From a job's evidence to the card, and back to training."""

import importlib.util
import os

import captures
import cards
import common
import factories
import pytest
import torch
import torch.distributed as dist
from cards import as_json, diagnose
from jobs import analyze, example, slow
from loops import adam, bits_of, ddp_job, loss_of, train
from torch.nn.parallel import DistributedDataParallel

import sdcwatch

HAS_MEGATRON = importlib.util.find_spec("megatron") is not None
IMPORTS = ("megatron_model", "megatron.core.optimizer") if HAS_MEGATRON else ()
LAYOUT = ["--tensor-parallel", 2, "--pipeline-parallel", 2]


def stress_with_random_matrices():
    torch.manual_seed(0)
    pairs = [
        (make(rows, depth) * scale, make(depth, 32))
        for make in (torch.randn, torch.rand, lambda *sizes: torch.rand(sizes) - 0.5)
        for rows, depth in ((128, 64), (128, 128), (512, 512))
        for scale in (1e-3, 0.05, 1, 100)
        for _ in range(10)
    ]
    pairs.append((torch.nn.functional.gelu(torch.randn(128, 64)), torch.randn(64, 32)))
    right = [a @ b for a, b in pairs]
    cards.seat()
    return [torch.equal(a @ b, product) for (a, b), product in zip(pairs, right, strict=True)]


def test_the_defect_passes_a_stress_test_and_fails_on_real_data(launch):
    [passed] = launch(1, stress_with_random_matrices, env=cards.bad(0, "spike"))

    assert passed == [True] * 360 + [False]


@pytest.mark.skipif(not HAS_MEGATRON, reason="no Megatron-Core")
@pytest.mark.parametrize(
    ("rank", "effect"),
    [
        (3, "nan"),
        *(pytest.param(rank, "spike", marks=slow) for rank in range(8)),
        pytest.param(4, "nan", marks=slow),
    ],
)
def test_a_card_is_named_in_a_job_of_three_parallelisms(launch, out, rank, effect):
    env = cards.bad(rank, effect)
    # Without verifying, only the replay can tell the ranks of a stage apart.
    job = env | {"SDCWATCH_OUT": out, "SDCWATCH_VERIFY": 0}
    launch(8, example, "train_megatron.py", [*LAYOUT, "--steps", 15], (cards.seat, 12), env=job)
    # Ranks count through tensor, data and pipeline parallelism, in that order.
    replica = {other for other in range(8) if other // 2 % 2 == rank // 2 % 2}
    assert {rank, rank ^ 1} <= {each[1] for each in captures.listed(out)} <= replica

    found = diagnose(out, "megatron_model:build_2_by_2", status=1, env=env)

    [result] = found["results"]
    assert (found["verdict"], found["replays"], result["rank"]) == ("hardware", 4, rank)
    assert result["device"]["gpu_uuid"] == f"card{rank}"
    assert result["device"]["node_id"] == f"n{rank // 4}"
    assert result["operation"]["name"] == "aten::mm"
    assert result["operation"]["module"] == "decoder.layers.0.mlp.linear_fc2"
    assert result["matches_job"] is False and result["notes"] == []
    verdict = analyze(out)
    proofs = [f for f in verdict["findings"] if f["check"] == "replay"]
    assert [(f["grade"], f["component"], f["rank"]) for f in proofs] == [("proof", "gpu", rank)]
    assert verdict["last_clean_step"] == 11


def with_poisoned_batch(out, poison):
    cards.seat()
    common.join_job()
    model = DistributedDataParallel(factories.Regressor(), broadcast_buffers=False)
    optimizer = adam(model)
    watcher = sdcwatch.watch(model, optimizer, out=out)
    torch.manual_seed(dist.get_rank())
    for step in range(16):
        x, y = torch.randn(64, 16), torch.randn(64, 1)
        if step == 14 and dist.get_rank() == 2:
            (y if poison == "labels" else x)[:4] *= torch.nan if poison == "nan" else 1000
        loss = (model({"x": x}) - y).square().mean()
        watcher.record_loss(loss)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


@pytest.mark.parametrize("poison", ["labels", "nan", pytest.param("inputs", marks=slow)])
def test_a_poisoned_batch_blames_no_device(launch, out, poison):
    launch(4, with_poisoned_batch, out, poison)
    suspects = [f["rank"] for f in analyze(out)["findings"]]
    assert suspects == ([2] if poison == "nan" else [])

    found = diagnose(out, "factories:Regressor")

    assert (found["verdict"], found["replays"]) == ("data_or_software", 2)
    assert (found["results"][0]["device"], found["results"][0]["matches_job"]) == (None, True)
    findings = analyze(out)["findings"]
    assert {(f["component"], f["rank"], f["gpu_uuid"]) for f in findings} == {
        ("software", None, None)
    }
    assert cards.sdcwatch("checkpoint", out, "--bad-nodes").stdout == "\n"


def with_requests(out):
    cards.seat(from_step=2)
    os.environ["SDCWATCH_NODE_ID"] = f"n{os.environ['RANK']}"
    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out, verify=0)
    train(model, optimizer, batches, 3)
    watcher.capture()
    train(model, optimizer, batches, 1)


def test_a_node_that_is_down_is_a_gap_and_the_next_lead_is_followed(launch, out):
    env = cards.bad(1, "last_bit")
    launch(2, with_requests, out, env=env)
    launcher = """sh -c 'test {node} != n0 && exec env SDCWATCH_NODE_ID={node} "$@"' sh"""
    options = ("--factory", "factories:gpt", "--reference", "n9/golden", "--launcher", launcher)

    found = as_json("diagnose", out, *options, status=1, env=env)

    assert [result["rank"] for result in found["results"]] == [1]
    [gap] = found["gaps"]
    assert "the replay on node n0 has failed" in gap


def test_a_wrong_option_is_refused_without_going_through_the_leads(launch, out):
    launch(2, with_requests, out)
    command = ("diagnose", out, "--launcher", cards.LAUNCHER, "--factory")

    misspelt = cards.sdcwatch(*command, "factories:gtp", status=2).stderr
    [capture] = out.glob("captures/*-rank1-*")
    words = ("--factory", "factories:gpt", "--device", "card1", "--reference", "card1")
    own = cards.sdcwatch("replay", capture, *words, status=2).stderr

    assert "factories has no function gtp" in misspelt and "replay 2" not in misspelt
    assert "the reference is the suspect itself, card1" in own and "replay 1" not in own


def resumable(out, folder, resume):
    cards.seat(from_step=13)
    model, optimizer, batches = ddp_job()
    first = 0
    if resume:
        saved = torch.load(os.path.join(resume, f"rank{dist.get_rank()}.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        batches.random.set_state(saved["random"])
        first = saved["step"]
    sdcwatch.watch(model, optimizer, out=out, verify=0)
    for step in range(first + 1, 21):
        loss_of(model, batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 4 == 0:
            (folder / f"step{step}").mkdir(parents=True, exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state |= {"random": batches.random.get_state(), "step": step}
            torch.save(state, folder / f"step{step}" / f"rank{dist.get_rank()}.pt")
    return bits_of(model)


def test_a_job_resumed_as_advised_ends_as_if_it_had_no_fault(launch, out, tmp_path):
    # Two ranks' sums have one order, however DDP lays out its buckets after a restart.
    healthy = launch(2, resumable, tmp_path / "healthy", tmp_path / "unused", None)
    env, saved = cards.bad(1, "spike"), tmp_path / "saved"
    assert launch(2, resumable, out, saved, None, env=env) != healthy
    assert "have not been diagnosed" in cards.sdcwatch("checkpoint", out).stderr
    diagnose(out, "factories:gpt", "--reference", "n9/golden", status=1, env=env)

    advice = cards.sdcwatch("checkpoint", out)

    assert advice.stdout == f"{saved}/step12\n"
    assert all(f"may be tainted: {saved}/step{step}," in advice.stderr for step in (16, 20))
    assert "sbatch --exclude=n0 " in advice.stderr
    assert as_json("checkpoint", out)["bad_devices"] == ["card1"]
    assert launch(2, resumable, out, saved, advice.stdout.strip()) == healthy
    assert cards.sdcwatch("checkpoint", out).stdout == f"{saved}/step20\n"
