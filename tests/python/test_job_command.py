"""Replays whose model is built by the job's own command."""

import hashlib
import importlib
import json
import os
import pty
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import cards
import pytest
from jobs import EXAMPLES, PROGRAM, slow

# As scripts do, it clears its output, logs, saves and calls home before the first forward pass.
SCRIPT = """
import os, shutil, socket, subprocess, sys, pathlib
import cards, common, torch, torch.distributed as dist, sdcwatch
from torch.utils.tensorboard import SummaryWriter

layout, port = sys.argv[1:]
device = common.join_job()
if "BAD_CARD" in os.environ and "SDCWATCH_DISABLE" not in os.environ:
    cards.seat(from_step=13)
own = pathlib.Path(f"output{dist.get_rank()}")
shutil.rmtree(own, ignore_errors=True)
os.makedirs(own / "logs")
(own / "config.tmp").write_text(str(os.getpid()))
os.replace(own / "config.tmp", own / "config")
assert (own / "config").read_text() == str(os.getpid())
SummaryWriter(own / "logs").add_scalar("started", 1)
subprocess.run(["sh", "-c", f"echo $$ >>{own}/history"], stderr=subprocess.DEVNULL)
try:
    socket.create_connection(("127.0.0.1", int(port))).close()
except OSError:
    pass
names = [None] * dist.get_world_size()
dist.all_gather_object(names, "rank")

model = common.GPT()
torch.save(model.state_dict(), own / "initial.pt")
if layout == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif layout == "fsdp1":
    model = torch.distributed.fsdp.FullyShardedDataParallel(model, device_id=device)
elif layout == "fsdp2":
    for part in (*model.blocks, model):
        torch.distributed.fsdp.fully_shard(part)
optimizer = torch.optim.AdamW(model.parameters())
batches = common.Batches(common.TEXT, dist.get_rank(), device)
try:
    with sdcwatch.watch(model, optimizer, verify=0, capture_step=14, capture_rank=1):
        for _ in range(16):
            tokens, targets = batches.next()
            common.cross_entropy(model(tokens), targets).backward()
            optimizer.step()
            optimizer.zero_grad()
finally:
    torch.save({}, own / "last.pt")
"""
IMPORTS = ("torch.distributed.fsdp", "torch.utils.tensorboard")


def as_a_script(folder, *arguments):
    os.chdir(folder)
    sys.orig_argv = ["python", "-u", "-X", "dev", "train.py", *arguments]
    sys.argv = sys.orig_argv[4:]
    importlib.import_module("sdcwatch._capture.command").STARTED_IN = str(folder)
    runpy.run_path("train.py", run_name="__main__")


def files_in(folder):
    files = (path for path in folder.glob("output*/**/*") if path.is_file())
    return {
        path: (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
        for path in files
    }


@pytest.fixture
def logger():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


@pytest.mark.parametrize("layout", ["ddp", "fsdp2", pytest.param("fsdp1", marks=slow)])
def test_the_card_is_named_and_nothing_of_the_jobs_is_touched(launch, tmp_path, logger, layout):
    (tmp_path / "train.py").write_text(SCRIPT)
    bad = cards.bad(1, "last_bit")
    launch(2, as_a_script, tmp_path, layout, str(logger.getsockname()[1]), env=bad)
    for _ in range(2):
        logger.accept()[0].close()
    before, [capture] = files_in(tmp_path), (tmp_path / "evidence/captures").glob("step14-*")
    replay = ("replay", capture, "--device=card1", "--reference=card0", "--runs=2")

    refusal = cards.sdcwatch(*replay, status=2, env=bad).stderr
    told = cards.sdcwatch(*replay, "--run-command", "--json", status=None, env=bad)
    if "lacks Landlock" in told.stderr:
        pytest.skip("this kernel lacks Landlock")

    assert f"--run-command to run: cd {tmp_path} && python train.py {layout} " in refusal
    assert told.returncode == 1, told.stderr
    [result] = json.loads(told.stdout)["results"]
    assert (result["verdict"], result["device"]["gpu_uuid"]) == ("hardware", "card1")
    assert result["operation"]["module"].endswith(".down")
    assert len(before) >= 10 and files_in(tmp_path) == before
    with pytest.raises(BlockingIOError):
        logger.accept()


def test_on_a_terminal_the_operator_is_asked(launch, tmp_path, logger):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch(2, as_a_script, tmp_path, "ddp", str(logger.getsockname()[1]))
    (tmp_path / "train.py").write_text("raise SystemExit('another script')")
    [capture] = (tmp_path / "evidence/captures").glob("step14-*")

    def answered(answer):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        subprocess.run([PROGRAM, "replay", capture], stdin=terminal, stderr=terminal, check=False)
        return os.read(keyboard, 1 << 16).decode()

    declined, agreed = answered(b"\n"), answered(b"y\n")

    assert "[y/N]" in declined and "replay 1" not in declined
    assert "(SystemExit: another script); name a function" in agreed or "lacks Landlock" in agreed


@slow
@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("train_deepspeed.py", 2),
        ("train_tensor_parallel.py", 2),
        ("train_megatron.py", 2),
        ("finetune_trainer.py", 2),
    ],
)
def test_each_frameworks_example_is_replayed_to_the_bit(out, tmp_path, script, ranks):
    torchrun = [
        Path(sys.executable).with_name("torchrun"),
        "--standalone",
        f"--nproc-per-node={ranks}",
    ]
    job = ("run", "--out", out, "--", *torchrun, EXAMPLES / script, "--steps=4")
    cards.run(
        PROGRAM, *job, env={"SDCWATCH_CAPTURE_STEP": 2, "SDCWATCH_CAPTURE_RANK": 1}, cwd=tmp_path
    )
    [capture] = (out / "captures").glob("step2-*")

    answer = cards.as_json("replay", capture, "--run-command", "--reference=other", "--runs=2")

    assert (answer["verdict"], answer["results"][0]["matches_job"]) == ("not_reproduced", True)
