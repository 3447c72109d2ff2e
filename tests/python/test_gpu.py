"""Scans, records and replays on a GPU. test_gpu_layouts.py has the jobs of several."""

import importlib.util
import json
import sys
from pathlib import Path

import gpu_jobs
import gpus
import pytest
from gpu_jobs import SETTINGS, STEPS
from jobs import EXAMPLES, PROGRAM, analyze, assert_clean, complaints_in, dump, run, slow


def test_a_tensor_is_scanned_on_its_own_device_and_no_other_gets_a_context(launch_on_gpus):
    launch_on_gpus(1, gpu_jobs.scan_elsewhere)


@pytest.mark.parametrize(
    "job", [gpu_jobs.without_waiting, gpu_jobs.graph_per_layer, gpu_jobs.graph_per_step]
)
def test_every_step_is_recorded(launch_on_gpus, out, job):
    launch_on_gpus(1, gpu_jobs.train, job, env=SETTINGS | {"SDCWATCH_OUT": out})

    assert complaints_in(launch_on_gpus.output) == []
    for kind, site in [("gradient", "blocks.0.up.weight"), ("activation", "blocks.1")]:
        steps = {row["step"] for row in dump(out, kind) if row.get("site") == site}
        assert steps == set(range(STEPS))


@pytest.mark.parametrize("habit", ["grows", "empties"])
def test_verifying_leaves_a_job_the_memory_that_it_needs(launch_on_gpus, out, habit):
    gpus.need(simulator=True)
    launch_on_gpus(1, gpu_jobs.short_of_memory, habit, env=SETTINGS | {"SDCWATCH_OUT": out})

    assert complaints_in(launch_on_gpus.output) == []
    assert max(row["step"] for row in dump(out, "effort") if row["checked"]) == 15


@slow
def test_an_unchanged_script_has_its_faulty_gemm_proven_and_its_capture_replays(out):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone")
    job = (*torchrun, EXAMPLES / "demo.py", "--faulty-rank", 0, "--faulty-step", 8, "--steps", 40)
    run(*gpus.command(PROGRAM, "run", "--out", out, "--", *job), env={"SDCWATCH_VERIFY": 0.25})

    [finding] = analyze(out)["findings"]
    assert (finding["grade"], finding["component"], finding["rank"]) == ("proof", "gpu", 0)
    assert finding["first_step"] >= 8 and finding["gpu_uuid"].startswith("GPU-")
    capture = min(path for path in (out / "captures").iterdir() if path.is_dir())
    factory = f"{Path(__file__).with_name('factories.py')}:wider_gpt"
    devices = min(gpus.count(), 3)
    replay = (PROGRAM, "replay", capture, "--factory", factory, "--json")
    replayed = run(*gpus.command(*replay, devices=devices), status=None)
    assert replayed.stdout, replayed.stderr
    # The fault was the job's own, so the card is sound. Its neighbours, if any, are the references.
    [result] = json.loads(replayed.stdout)["results"]
    assert ("runs agree with the" if devices > 1 else "its runs agree") in result["detail"]


@pytest.mark.skipif(
    not importlib.util.find_spec("transformer_engine"), reason="no Transformer Engine"
)
def test_transformer_engines_gemms_are_verified_and_change_no_bit(out):
    if gpus.simulated():
        pytest.skip("cudasim cannot run Transformer Engine")
    job = (sys.executable, gpu_jobs.__file__, "transformer_engine")
    unwatched = run(*gpus.command(*job), env={"SDCWATCH_DISABLE": 1})
    watch = (PROGRAM, "run", "--out", out, "--")
    watched = run(*gpus.command(*watch, *job), env={"SDCWATCH_VERIFY": 1})

    assert watched.stdout == unwatched.stdout
    assert assert_clean(out, STEPS)["coverage"]["recompute"]["checked"] > 0
