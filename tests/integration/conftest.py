import json
import os
import subprocess
from pathlib import Path

import pytest
from servers import Postgres, Webhook

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD_DIR", ROOT / "build/dev")).resolve()
BIN = BUILD / "bin"
CUDASIM = ROOT.parent / "shared/cudasim/run"

needs_cuda = pytest.mark.skipif(not (BIN / "train_cuda").exists(), reason="built without CUDA")
needs_cudasim = pytest.mark.skipif(not CUDASIM.exists(), reason="cudasim is not there")


def run(*command, status=0, env=None, **options):
    """`status` None accepts any."""
    result = subprocess.run(
        list(command),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=900,
        env=os.environ | (env or {}),
        **options,
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def gpu_count():
    """`make gpu-check` builds for this machine's GPUs. Other builds may not suit them."""
    if "CMAKE_CUDA_ARCHITECTURES:STRING=native" not in (BUILD / "CMakeCache.txt").read_text():
        return 0
    return run("nvidia-smi", "-L", status=None).stdout.count("GPU-")


def sdcwatch(*arguments, **options):
    return run(BIN / "sdcwatch", *arguments, **options)


def analyze(folder):
    result = sdcwatch("analyze", folder, "--json", status=None)
    assert result.stdout, result.stderr
    verdict = json.loads(result.stdout)
    expected = {"clean": 0, "suspect": 1, "corrupt": 1, "unknown": 2}[verdict["verdict"]]
    assert result.returncode == expected
    return verdict


def dump(folder):
    return [json.loads(line) for line in sdcwatch("dump", folder).stdout.split("\n") if line]


def blamed(verdict):
    return [(f["grade"], f["component"], f["rank"], f["first_step"]) for f in verdict["findings"]]


def gaps(verdict):
    return {gap["kind"] for gap in verdict["gaps"]}


@pytest.fixture
def fleet(tmp_path):
    from fleets import Fleet  # It imports this file.

    made = Fleet(tmp_path)
    with made.processes:
        yield made


@pytest.fixture
def postgres(fleet):
    with Postgres() as server:
        fleet.set({"ledger": server.url})
        yield server


@pytest.fixture
def webhook(fleet):
    with Webhook() as server:
        fleet.set({"service.webhook": server.url})
        yield server


@pytest.fixture(scope="session")
def nvml(tmp_path_factory):
    from nodes import build_stand_in  # It imports this file.

    return build_stand_in(tmp_path_factory.mktemp("nvml"))
