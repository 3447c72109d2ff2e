"""Saves are noticed with no change to the script, and only whole ones are advised."""

import importlib.util
import io
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from os import replace
from pathlib import Path

import common
import pytest
import torch
import torch.distributed as dist
from cards import as_json
from cards import sdcwatch as program
from jobs import assert_clean, example
from loops import ddp_job, train
from torch import save
from torch.optim.optimizer import register_optimizer_step_pre_hook

import sdcwatch


def states(out, status=0):
    listed = as_json("checkpoint", out, status=status)["checkpoints"]
    return [(c["step"], c["saver"], c["state"], *map(os.path.basename, c["paths"])) for c in listed]


def with_savers(out, folder):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    os.chdir(folder)

    def one_file():
        save(model.state_dict(), "plain.pt")
        save({"losses": torch.ones(3)}, "metrics.pt")
        save(model.state_dict(), io.BytesIO())

    def opened_and_renamed():
        with open("unfinished.tmp", "wb") as file:
            save({"state": {"model": model.module.state_dict()}}, file)
        os.replace("unfinished.tmp", "renamed.pt")

    def folder_renamed():
        from safetensors.torch import save_file

        os.mkdir("tmp")
        save_file(model.module.state_dict(), "tmp/model.safetensors")
        save(optimizer.state_dict(), "tmp/optimizer.pt")
        shutil.move("tmp", "moved")

    for saver in (one_file, opened_and_renamed, folder_renamed):
        train(model, optimizer, batches, 1)
        if dist.get_rank() == 0:
            saver()
    train(model, optimizer, batches, 1)
    from torch.distributed.checkpoint import async_save
    from torch.distributed.checkpoint import save as save_together

    save_together(model.state_dict(), checkpoint_id="together")
    train(model, optimizer, batches, 1)
    group = dist.new_group()
    later = async_save(model.state_dict(), checkpoint_id="later", process_group=group)
    train(model, optimizer, batches, 2)
    later.result()


def test_torchs_savers_are_noticed(launch, out, tmp_path):
    launch(2, with_savers, out, tmp_path)

    assert states(out) == [
        (5, "torch_distributed", "cleared", "later"),
        (4, "torch_distributed", "cleared", "together"),
        (3, "file", "cleared", "moved"),
        (2, "file", "cleared", "renamed.pt"),
        (1, "file", "cleared", "plain.pt"),
    ]
    shutil.rmtree(tmp_path / "later")
    assert program("checkpoint", out).stdout == f"{tmp_path}/together\n"
    shutil.rmtree(tmp_path / "together")
    (tmp_path / "moved/optimizer.pt").unlink()
    shutil.copyfile(tmp_path / "plain.pt", tmp_path / "renamed.pt")
    assert [state[2] for state in states(out)] == ["missing"] * 3 + ["changed", "cleared"]


def with_renames(out, folder):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    os.chdir(folder)
    train(model, optimizer, batches, 1)
    save(model.state_dict(), "stays.pt")
    with pytest.raises(FileNotFoundError):
        os.rename("stays.pt", "no/such/folder.pt")

    train(model, optimizer, batches, 1)
    save(model.state_dict(), "reused.tmp")
    Path("reused.tmp").replace("moved.pt")
    Path("reused.tmp").touch()  # Another file under the old name is no sign of a failure.

    train(model, optimizer, batches, 1)
    save(obj=model.state_dict(), f="first.tmp")
    replace(src="first.tmp", dst="second.tmp")
    replace(b"second.tmp", b"twice.pt")
    train(model, optimizer, batches, 1)


def test_a_rename_is_followed_unless_it_fails(launch, out, tmp_path):
    launch(1, with_renames, out, tmp_path)

    assert states(out) == [
        (3, "file", "cleared", "twice.pt"),
        (2, "file", "cleared", "moved.pt"),
        (1, "file", "cleared", "stays.pt"),
    ]


def renamed_by_a_worker(out, folder):
    model, optimizer, batches = ddp_job()
    before = dict(vars(os))
    sdcwatch.watch(model, optimizer, out=out)
    with ProcessPoolExecutor(1) as pool:
        for _ in range(3):
            train(model, optimizer, batches, 1)
            save(model.state_dict(), folder / "last.tmp")
            pool.submit(os.replace, folder / "last.tmp", folder / "last.pt").result()
    return vars(os) == before


def test_a_job_that_pickles_os_replace_runs_to_its_end(launch, out, tmp_path):
    assert launch(1, renamed_by_a_worker, out, tmp_path) == [True]

    assert (tmp_path / "last.pt").exists()
    assert_clean(out, 3)


class Unsaveable:
    def __reduce__(self):
        raise OSError("the disk is full")


def overwriting(out, folder, fault):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    for step in range(1, 7):
        train(model, optimizer, batches, 1)
        if fault == "weight" and step == 4 and dist.get_rank() == 1:
            sdcwatch.faults.corrupt(model.module.head.weight)
        if dist.get_rank() == 0 and step % 2 == 0:
            state = model.state_dict()
            if fault == "save" and step == 6:
                with pytest.raises(OSError):
                    save(state | {"more": Unsaveable()}, folder / "latest.pt")
            else:
                save(state, folder / "latest.pt")


@pytest.mark.parametrize(("fault", "state"), [("weight", "may_be_tainted"), ("save", "unfinished")])
def test_a_good_checkpoint_that_was_overwritten_is_not_advised(launch, out, tmp_path, fault, state):
    launch(3, overwriting, out, tmp_path, fault)

    assert states(out, status=1) == [(6, "file", state, "latest.pt")]
    result = program("checkpoint", out, status=1)
    assert result.stdout == "" and "no checkpoint is cleared" in result.stderr
    launch(3, overwriting, out, tmp_path, None)
    warning = "attempt 1 counts its steps afresh"
    assert (warning in program("checkpoint", out).stderr) == (fault == "weight")


def save_with_deepspeed(folder):
    import deepspeed

    step = deepspeed.DeepSpeedEngine.step

    def step_and_save(engine):
        step(engine)
        if engine.micro_steps == 4:
            engine.save_checkpoint(folder)

    deepspeed.DeepSpeedEngine.step = step_and_save


def save_with_megatron(folder):
    import megatron_model
    from megatron.core.dist_checkpointing import save as save_sharded

    build, models, steps = megatron_model.build, [], []
    megatron_model.build = lambda *given: models.append(build(*given)) or models[0]
    torch.cuda.synchronize = lambda *_: None

    def before_update(*_):
        steps.append(None)
        if len(steps) == 3:
            del sys.modules["__main__"].__file__  # Megatron's helper process would run it again.
            os.makedirs(folder / "iteration2", exist_ok=True)
            save_sharded(
                models[0].sharded_state_dict() | {"param_groups": []}, folder / "iteration2"
            )

    register_optimizer_step_pre_hook(before_update)


@pytest.mark.parametrize(
    ("saver", "arguments", "hook", "name"),
    [
        ("deepspeed", ["--stage", 2], save_with_deepspeed, "global_step2"),
        ("megatron", ["--tensor-parallel", 2], save_with_megatron, "iteration2"),
    ],
)
def test_a_frameworks_folder_is_one_checkpoint(launch, out, tmp_path, saver, arguments, hook, name):
    if not importlib.util.find_spec(saver):
        pytest.skip(f"no {saver}")
    arguments = [*arguments, "--steps", 4, "--text", common.TEXT]

    launch(2, example, f"train_{saver}.py", arguments, (hook, tmp_path), env={"SDCWATCH_OUT": out})

    assert states(out) == [(2, saver, "cleared", name)]
