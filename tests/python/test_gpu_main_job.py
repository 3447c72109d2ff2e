"""An unchanged Trainer script under `sdcwatch run`, with FSDP2 on 4 GPUs, at default settings."""

import importlib.util
import sys

import gpus
import pytest
from jobs import EXAMPLES, PROGRAM, analyze, assert_clean, run, weights_in
from tiny_model import save_tiny_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no Trainer")

RANKS = 4
STEPS = 12
FAULTY = 2
ASK_UUID = f"import torch; print(torch.cuda.get_device_properties({FAULTY}).uuid)"


@pytest.fixture(scope="module")
def model(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    launch(1, save_tiny_model, folder)
    return folder


def train(model, folder, *watch, **simulator):
    job = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    job += [f"--nproc-per-node={RANKS}", EXAMPLES / "finetune_trainer.py", "--fsdp"]
    job += ["--model", model, "--steps", STEPS, "--deterministic"]
    return run(*gpus.command(*watch, *job, devices=RANKS, **simulator), cwd=folder)


def test_a_healthy_run_is_clean_and_changes_no_bit(model, out, tmp_path):
    unwatched = train(model, tmp_path)

    watched = train(model, tmp_path, PROGRAM, "run", "--out", out, "--")

    assert weights_in(watched.stdout) == weights_in(unwatched.stdout) != []
    assert "sdcwatch: warning" not in watched.stderr
    assert_clean(out, STEPS)


def test_a_gpu_that_was_always_faulty_is_named_by_its_uuid(model, out, tmp_path):
    fault = f"op=gemm,device={FAULTY},bit=0,rate=0.0002"

    train(model, tmp_path, PROGRAM, "run", "--out", out, "--", faults=[fault])

    uuid = run(*gpus.command(sys.executable, "-c", ASK_UUID, devices=RANKS)).stdout.strip()
    named = {(f["grade"], f["component"], f["gpu_uuid"]) for f in analyze(out)["findings"]}
    assert named == {("proof", "gpu", f"GPU-{uuid}")}
