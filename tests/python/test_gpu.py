"""What only a real GPU can show."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from jobs import EXAMPLES, PROGRAM, analyze, assert_clean, dump, run, weights_in

LISTED = (
    run("nvidia-smi", "-L", status=None).stdout.count("GPU-") if shutil.which("nvidia-smi") else 0
)
HIDDEN = os.environ["HIDDEN_GPUS"]
GPUS = (
    list(map(str, range(LISTED)))
    if HIDDEN == "all"
    else list(filter(None, HIDDEN.split(",")))[:LISTED]
)
ENV = {
    "CUDA_VISIBLE_DEVICES": ",".join(GPUS),
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "PYTHONPATH": EXAMPLES,
}
JOBS = Path(__file__).with_name("gpu_jobs.py")

pytestmark = pytest.mark.skipif(not GPUS, reason="needs a GPU")


def test_a_tensor_is_scanned_on_its_own_device_and_no_other_gets_a_context():
    run(sys.executable, JOBS, "scan_elsewhere", env=ENV)


@pytest.mark.parametrize("job", ["without_waiting", "graph_per_layer", "graph_per_step"])
def test_watching_changes_no_bit_and_records_every_step(out, job):
    unwatched = run(sys.executable, JOBS, job, env=ENV | {"SDCWATCH_DISABLE": 1})
    watched = run(sys.executable, JOBS, job, env=ENV | {"SDCWATCH_OUT": out})

    assert watched.stdout == unwatched.stdout and "sdcwatch: " not in watched.stderr
    for kind, site in [("gradient", "blocks.0.up.weight"), ("activation", "blocks.1")]:
        steps = {row["step"] for row in dump(out, kind) if row.get("site") == site}
        assert steps == set(range(6))


def torchrun(script, ranks):
    launcher = (sys.executable, "-m", "torch.distributed.run", "--standalone")
    return (*launcher, "--nproc-per-node", ranks, EXAMPLES / script)


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")


@pytest.mark.parametrize(
    ("script", "package"),
    [
        ("train_ddp.py", "torch"),
        ("train_fsdp.py", "torch"),
        ("train_tensor_parallel.py", "torch"),
        ("train_megatron.py", "megatron"),
        ("train_deepspeed.py", "deepspeed"),
    ],
)
def test_nccl_jobs_are_clean(out, script, package):
    needs(package)
    ranks = min(len(GPUS), 2)
    if ranks == 1 and script != "train_ddp.py":
        pytest.skip("needs 2 GPUs")
    env = ENV | {"SDCWATCH_OUT": out, "SDCWATCH_VERIFY": 0.25}

    result = run(*torchrun(script, ranks), "--steps", 24, env=env)

    assert len(weights_in(result.stdout)) == ranks
    coverage = assert_clean(out, 24)["coverage"]
    assert coverage["conservation" if ranks > 1 else "recompute"]["checked"] > 0


def test_a_faulty_gemm_is_proven_on_its_gpu_and_its_capture_replays(out):
    job = (*torchrun("demo.py", 1), "--faulty-rank", 0, "--faulty-step", 8, "--steps", 40)
    run(PROGRAM, "run", "--out", out, "--", *job, env=ENV | {"SDCWATCH_VERIFY": 0.25})

    [finding] = analyze(out)["findings"]
    assert (finding["grade"], finding["component"], finding["rank"]) == ("proof", "gpu", 0)
    assert finding["first_step"] >= 8 and finding["gpu_uuid"].startswith("GPU-")
    capture = min(path for path in (out / "captures").iterdir() if path.is_dir())
    factory = f"{JOBS.with_name('factories.py')}:wider_gpt"
    replayed = run(PROGRAM, "replay", capture, "--factory", factory, "--json", env=ENV, status=None)
    assert replayed.stdout, replayed.stderr
    # The fault was the job's own, so the card is sound. Its neighbours, if any, are the references.
    [result] = json.loads(replayed.stdout)["results"]
    assert ("runs agree with the" if len(GPUS) > 1 else "its runs agree") in result["detail"]


def test_transformer_engines_gemms_are_verified_and_change_no_bit(out):
    needs("transformer_engine")
    job = (sys.executable, JOBS, "transformer_engine")
    unwatched = run(*job, env=ENV | {"SDCWATCH_DISABLE": 1})
    watched = run(PROGRAM, "run", "--out", out, "--", *job, env=ENV | {"SDCWATCH_VERIFY": 1})

    assert watched.stdout == unwatched.stdout
    assert assert_clean(out, 6)["coverage"]["recompute"]["checked"] > 0
