"""Taint follows the weights, whatever a resumed job calls itself, its files or its steps."""

import contextlib
import os
import shutil
import signal
import sys
import uuid

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cards import as_json
from cards import sdcwatch as program
from jobs import analyze, assert_clean
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import sdcwatch

IMPORTS = ("torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp")


def build(optimizer=torch.optim.AdamW, dtype=torch.float32, is_sharded=False):
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(12, 12, dtype=dtype) for _ in range(4)))
    if is_sharded:
        mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
        model = dist.fsdp.fully_shard(model, mesh=mesh)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(1 + dist.get_rank())
    return model, optimizer(model.parameters(), lr=1e-3)


def step(model, optimizer):
    x = torch.randn(4, 12, dtype=next(model.parameters()).dtype)
    (model(x) - x).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def damage(model):
    if dist.get_rank() == 0:
        sdcwatch.faults.corrupt(next(model.parameters()).data, effect="high_mantissa_bit")


def attempt(folder, first, last, options):
    """Saves every 10 steps, to files of this attempt's own."""
    os.chdir(folder)
    model, optimizer = build(**options.get("build", {}))
    if source := options.get("resume"):
        state = torch.load(source)
        model.load_state_dict(state["model"])
        if "build" not in options:
            optimizer.load_state_dict(state["optimizer"])
    with sdcwatch.watch(model, optimizer, **options.get("watch", {})):
        for now in range(first, last):
            if now == options.get("damage"):
                damage(model)
            step(model, optimizer)
            if now == options.get("damage_after"):
                damage(model)
            if dist.get_rank() == 0 and now % 10 == 9:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                torch.save(state, f"{options.get('name', 'step')}{now + 1}.pt")
        if options.get("kill"):
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def cleared(folder, *more):
    plan = as_json("checkpoint", folder / "evidence", *more, status=None)
    listed = plan["checkpoints"]
    return [(os.path.basename(c["paths"][0]), c["step"]) for c in listed if c["state"] == "cleared"]


@pytest.fixture(scope="module")
def original(launch, tmp_path_factory):
    """Rank 0's weights are damaged in step 15."""
    folder = tmp_path_factory.mktemp("original")
    launch(3, attempt, folder, 0, 20, {"damage": 15}, env={"SLURM_JOB_ID": 1})
    shutil.copytree(folder / "evidence", folder / "as_it_was")
    return folder


@pytest.fixture
def faulty(original):
    shutil.rmtree(original / "evidence")
    shutil.copytree(original / "as_it_was", original / "evidence")
    return original


@pytest.mark.parametrize(
    ("ranks", "built", "basis"),
    [
        (3, None, "content"),
        (2, {"optimizer": torch.optim.SGD}, "content"),
        (2, {"dtype": torch.float64}, "file"),
    ],
    ids=["alike", "sgd", "cast"],
)
@pytest.mark.parametrize("source", [10, 20])
def test_a_copy_of_a_checkpoint_passes_its_taint_on(launch, faulty, ranks, built, basis, source):
    shutil.copyfile(faulty / f"step{source}.pt", faulty / "copy.pt")
    options = {"resume": "copy.pt", "name": "child"} | ({"build": built} if built else {})

    launch(ranks, attempt, faulty, source, source + 10, options, env={"SLURM_JOB_ID": 2})

    child = [("child20.pt", 20)] if source == 10 else []
    assert cleared(faulty) == cleared(faulty, "--job", 2) == [*child, ("step10.pt", 10)]
    plan = as_json("checkpoint", faulty / "evidence", "--job", 2)
    assert (plan["starts"][1]["basis"], plan["starts"][1]["step"]) == (basis, source)
    assert plan["verdict"] == ("clean" if source == 10 else "corrupt")
    assert plan["last_clean_step"] == (19 if source == 10 else 14)
    assert len(plan["bad_nodes"]) == 1


def test_an_operator_can_accept_a_checkpoint_for_its_descendants(launch, faulty):
    evidence = faulty / "evidence"
    launch(2, attempt, faulty, 20, 30, {"resume": "step20.pt"}, env={"SLURM_JOB_ID": 2})
    refusal = "inherited from attempt 0 (job 1): a proof by the replica check on rank 0 at step 15"
    assert refusal in program("checkpoint", evidence).stderr
    assert "--reason" in program("checkpoint", evidence, "--accept", "x", status=2).stderr
    missing = program("checkpoint", evidence, "--accept", "x", "--reason", "y", status=2)
    assert "does not exist" in missing.stderr

    result = program("checkpoint", evidence, "--accept", faulty / "step20.pt", "--reason", "1 bit")

    assert result.stdout == f"{faulty}/step30.pt\n"
    assert f"has accepted {faulty}/step20.pt: 1 bit" in result.stderr
    launch(3, attempt, faulty, 30, 40, {"resume": "step30.pt", "damage": 35})
    assert cleared(faulty)[0] == ("step30.pt", 30)
    assert analyze(evidence)["verdict"] == "corrupt"


def test_weights_from_nowhere_are_not_cleared_after_a_proof_until_accepted(launch, faulty):
    state = torch.load(faulty / "step20.pt")
    state["model"] = {name: 0.5 * weight for name, weight in state["model"].items()}
    torch.save(state, faulty / "converted.pt")

    launch(2, attempt, faulty, 20, 30, {"resume": "converted.pt"}, env={"SLURM_JOB_ID": 2})

    result = program("checkpoint", faulty / "evidence", "--job", 2, status=1)
    assert "match no known checkpoint" in result.stderr
    assert f"the safest is {faulty}/step30.pt, with 10 steps in doubt" in result.stderr
    accept = ("--accept", faulty / "converted.pt", "--reason", "it is from a backup")
    assert cleared(faulty, "--job", 2, *accept) == [("step30.pt", 30)]


@pytest.mark.parametrize("state_bytes", [None, 512], ids=["whole", "turns"])
@pytest.mark.parametrize("damage_after", [None, 19])
def test_the_last_save_is_cleared_unless_it_was_damaged_at_rest(
    launch, tmp_path, state_bytes, damage_after
):
    watch = {"state_bytes_per_step": state_bytes} if state_bytes else {}
    launch(3, attempt, tmp_path, 0, 20, {"damage_after": damage_after, "watch": watch})

    assert (("step20.pt", 20) in cleared(tmp_path)) == (damage_after is None)
    assert_clean(tmp_path / "evidence", 20)


@pytest.mark.parametrize("damage_after", [None, 19])
def test_the_evidence_of_a_save_outlasts_a_kill(launch, tmp_path, damage_after):
    with pytest.raises(AssertionError, match="status -9"):
        launch(3, attempt, tmp_path, 0, 20, {"kill": True, "damage_after": damage_after})
    launch(3, attempt, tmp_path, 20, 30, {"resume": "step20.pt"})

    sound = [("step30.pt", 30), ("step20.pt", 20)] if damage_after is None else []
    assert cleared(tmp_path) == [*sound, ("step10.pt", 10)]


def sharded_attempt(folder, source, target, spoil):
    os.chdir(folder)
    model, optimizer = build(is_sharded=True)
    sdcwatch.watch(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    if source:
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=source)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    for now in range(4):
        if spoil and now == 2 and dist.get_rank() == 1:
            sdcwatch.faults.inject("collective", effect="high_mantissa_bit", max_strikes=1)
        step(model, optimizer)
    weights, state = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": state}, checkpoint_id=target)


@pytest.mark.parametrize("spoil", [False, True])
def test_a_resharded_copy_keeps_its_lineage_and_its_steps(launch, tmp_path, spoil):
    launch(3, sharded_attempt, tmp_path, None, "first", spoil)
    shutil.copytree(tmp_path / "first", tmp_path / "copy", copy_function=shutil.copyfile)
    launch(2, sharded_attempt, tmp_path, "copy", "second", False)

    assert cleared(tmp_path) == ([] if spoil else [("second", 8), ("first", 4)])
    if not spoil:
        shutil.copyfile(tmp_path / "first/__0_0.distcp", tmp_path / "second/__0_0.distcp")
        assert cleared(tmp_path) == [("first", 4)]


def test_unrelated_launches_of_torchrun_are_other_jobs(launch, tmp_path):
    for options in ({"damage": 5, "name": "other"}, {}):
        launch(3, attempt, tmp_path, 0, 10, options, env={"TORCHELASTIC_RUN_ID": uuid.uuid4()})

    assert_clean(tmp_path / "evidence", 10)
    assert cleared(tmp_path) == [("step10.pt", 10)]
    assert len(as_json("checkpoint", tmp_path / "evidence")["bad_nodes"]) == 1
    assert as_json("analyze", tmp_path / "evidence", "--job", "unnamed", status=1)["attempts"] == 2


def with_lasting_nan(out):
    model, optimizer = build(is_sharded=True)
    scaler = torch.amp.GradScaler("cpu")
    sdcwatch.watch(model, optimizer, out=out)
    for now in range(16):
        scaler.scale(model(torch.randn(4, 12)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        if now == 5 and dist.get_rank() == 1:
            next(model.parameters()).data.to_local()[0, 0] = torch.nan


def test_nan_that_lasts_under_a_loss_scaler_is_a_finding(launch, out):
    launch(2, with_lasting_nan, out)

    verdict = analyze(out)
    assert [finding["first_step"] for finding in verdict["findings"]] == [6]
    assert verdict["last_clean_step"] == 4


def crashing(out, ending):
    model, optimizer = build()
    watcher = sdcwatch.watch(model, optimizer, out=out)
    step(model, optimizer)
    if ending == "unhandled":
        sys.last_value = MemoryError()  # As the interpreter leaves it for atexit.
        return
    with contextlib.suppress(MemoryError, SystemExit):
        try:
            with watcher if ending == "with" else contextlib.nullcontext():
                raise MemoryError
        except MemoryError:
            sys.exit(1)


@pytest.mark.parametrize("ending", ["with", "exit", "unhandled"])
def test_a_job_that_an_exception_ends_is_not_clean(launch, out, ending):
    launch(2, crashing, out, ending)

    assert [gap["kind"] for gap in analyze(out)["gaps"]] == ["crashed"]
