"""Saves are noticed with no change to the script, and only whole ones are advised."""

import importlib.util
import io
import os
import shutil
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from os import replace
from pathlib import Path

import common
import pytest
import torch
import torch.distributed as dist
from cards import as_json
from cards import sdcwatch as program
from jobs import assert_clean, example, slow
from loops import adam, bits_of, ddp_job, start, train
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


def with_other_savers(out, folder):
    import fsspec

    model, optimizer, batches = ddp_job()
    watcher = sdcwatch.watch(model, optimizer, out=out)
    os.chdir(folder)

    def in_a_buffer():
        save(model.state_dict(), buffer := io.BytesIO())
        return buffer.getvalue()

    def buffered_and_renamed():
        content = in_a_buffer()
        Path("decoy.pt").write_bytes(bytes(len(content)))
        Path("buffered.tmp").write_bytes(content)
        os.replace("buffered.tmp", "buffered.pt")

    def opened_first():
        with open("opened.pt", "wb") as file:
            file.write(in_a_buffer())

    def remote():
        with fsspec.open("memory://bucket/direct.pt", "wb") as file:
            save(model.state_dict(), file)

    def buffered_and_remote():
        content = in_a_buffer()
        for name, data in (("metrics.json", b"{}"), ("uploaded.pt", content)):
            with fsspec.open(f"memory://bucket/{name}", "wb") as file:
                file.write(data)

    def one_temporary_name_twice():
        os.mkdir("pair")
        for name, part in (("model", model), ("optimizer", optimizer)):
            save(part.state_dict(), "next.tmp")
            os.replace("next.tmp", f"pair/{name}.pt")

    def declared():
        os.mkdir("declared")
        Path("declared/weights.raw").write_bytes(b"".join(bits_of(model)))
        save(optimizer.state_dict(), "beside.pt")
        watcher.record_checkpoint("declared/")

    savers = (opened_first, buffered_and_renamed, remote, buffered_and_remote)
    for saver in (*savers, one_temporary_name_twice, declared):
        train(model, optimizer, batches, 1)
        saver()


def test_saves_through_buffers_and_fsspec_and_declared_ones_are_noticed(launch, out, tmp_path):
    launch(1, with_other_savers, out, tmp_path)

    names = ["opened.pt", "buffered.pt", "direct.pt", "uploaded.pt", "pair", "declared"]
    assert states(out)[::-1] == [(i + 1, "file", "cleared", name) for i, name in enumerate(names)]
    (tmp_path / "declared/weights.raw").write_bytes(b"others")
    assert states(out)[0] == (6, "file", "changed", "declared")


def with_a_backup(out, folder):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    os.chdir(folder)
    for step in range(3):
        train(model, optimizer, batches, 1)
        save(model.state_dict(), "next.tmp")
        if step != 0:
            os.replace("last.pt", "previous.pt")
        os.replace("next.tmp", "last.pt")


def test_a_rename_moves_only_what_was_saved_before_it(launch, out, tmp_path):
    launch(1, with_a_backup, out, tmp_path)

    assert states(out) == [(3, "file", "cleared", "last.pt"), (2, "file", "cleared", "previous.pt")]


def with_an_export(out, folder):
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    train(model, optimizer, batches, 2)
    if dist.get_rank() == 0:
        save(model.state_dict(), folder / "last.pt")
        time.sleep(0.5)  # Saves in quick succession share one reading of the weights.
        save(model.half().state_dict(), folder / "export.pt")


def test_what_one_rank_exports_last_does_not_spoil_the_checkpoint(launch, out, tmp_path):
    launch(2, with_an_export, out, tmp_path)

    assert program("checkpoint", out).stdout == f"{tmp_path}/last.pt\n"
    assert_clean(out, 2)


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
    assert states(out) == [(6, "file", "cleared", "latest.pt")]


def save_with_deepspeed(folder):
    import deepspeed

    step = deepspeed.DeepSpeedEngine.step

    def step_and_save(engine):
        step(engine)
        if engine.micro_steps == 4:
            engine.save_checkpoint(folder)

    deepspeed.DeepSpeedEngine.step = step_and_save


def save_with_megatron(folder, is_async=False):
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
            state = models[0].sharded_state_dict() | {"param_groups": []}
            steps[-1] = save_sharded(state, folder / "iteration2", async_sharded_save=is_async)
        elif len(steps) == 4 and is_async:
            steps[2].execute_sync()

    register_optimizer_step_pre_hook(before_update)


def save_async_with_megatron(folder):
    save_with_megatron(folder, is_async=True)


@pytest.mark.parametrize(
    ("saver", "arguments", "hook", "name"),
    [
        ("deepspeed", ["--stage", 2], save_with_deepspeed, "global_step2"),
        ("megatron", ["--tensor-parallel", 2], save_with_megatron, "iteration2"),
        pytest.param("megatron", [], save_async_with_megatron, "iteration2", marks=slow),
    ],
)
def test_a_frameworks_folder_is_one_checkpoint(launch, out, tmp_path, saver, arguments, hook, name):
    if not importlib.util.find_spec(saver):
        pytest.skip(f"no {saver}")
    arguments = [*arguments, "--steps", 4, "--text", common.TEXT]

    launch(2, example, f"train_{saver}.py", arguments, (hook, tmp_path), env={"SDCWATCH_OUT": out})

    assert states(out) == [(2, saver, "cleared", name)]


def with_decoupled_saves(out, folder):
    """A save is committed in the step after it, so the second never is."""
    import deepspeed

    vars(sys.modules["__main__"]).pop("__file__", None)  # The writer's process would run it again.
    os.environ |= {"CROSS_SIZE": "1", "CROSS_RANK": "0", "LOCAL_SIZE": "1"}
    start()
    model = torch.nn.Linear(8, 8)
    writer = {"type": "python", "decoupled": True, "data_parallel": "replica"}
    config = {"train_batch_size": 1, "checkpoint": {"writer": writer}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adam(model), config=config)
    with sdcwatch.watch(engine, out=out):
        for _ in range(2):
            engine.backward(engine(torch.ones(1, 8)).sum())
            engine.step()
            engine.save_checkpoint(folder)


@pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="no deepspeed")
def test_a_decoupled_save_is_whole_only_once_it_is_committed(launch, out, tmp_path):
    launch(1, with_decoupled_saves, out, tmp_path)

    assert states(out) == [
        (2, "deepspeed", "unfinished", "global_step2"),
        (1, "deepspeed", "cleared", "global_step1"),
    ]


def with_megatrons_async_writer(out, folder):
    """As Megatron-LM saves the format fsdp_dtensor."""
    import megatron_on_cpu  # noqa: F401
    from torch.distributed.checkpoint import DefaultSavePlanner

    if has_own_writer := importlib.util.find_spec(
        "megatron.core.dist_checkpointing.strategies.filesystem_async"
    ):
        from megatron.core.dist_checkpointing.strategies import filesystem_async, state_dict_saver
    else:
        from nvidia_resiliency_ext.checkpointing.async_ckpt import (
            filesystem_async,
            state_dict_saver,
        )

    vars(sys.modules["__main__"]).pop("__file__", None)
    torch.cuda.synchronize, torch.cuda.current_device = lambda *_: None, lambda: "cpu"
    model, optimizer, batches = ddp_job()
    sdcwatch.watch(model, optimizer, out=out)
    for name in ("finalized", "pending"):
        train(model, optimizer, batches, 1)
        writer = filesystem_async.FileSystemWriterAsync(folder / name, thread_count=1)
        plan = state_dict_saver.save_state_dict_async_plan(
            model.state_dict(), writer, None, 0, planner=DefaultSavePlanner()
        )
        write, preload, (rank, _, results) = writer.get_save_function_and_args()
        write(rank, preload(), results)
        train(model, optimizer, batches, 1)
        if name == "finalized":
            state_dict_saver.save_state_dict_async_finalize(
                *(plan[0] if has_own_writer else [plan])
            )


@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="no megatron")
def test_an_async_save_of_megatron_is_whole_only_once_it_is_finalized(launch, out, tmp_path):
    launch(1, with_megatrons_async_writer, out, tmp_path)

    assert [(state[0], *state[2:]) for state in states(out)] == [
        (3, "unfinished", "pending"),
        (1, "cleared", "finalized"),
    ]
