"""Every reader past its limits, under a cap on memory and on processor time."""

import os
import shutil

import pytest
from conftest import BIN, ROOT, run

DATA = ROOT / "tests/data"
CAPS = ("prlimit", f"--as={2 << 30}", "--cpu=120")
LOG = next((DATA / "v1/training").rglob("rank00002-*")).relative_to(DATA / "v1/training")

# The file, the sample that it starts as, and a command that reads it.
READERS = {
    "log": (f"evidence/{LOG}", f"v1/training/{LOG}", "analyze evidence --threads 1"),
    "diagnosis": ("evidence/diagnoses/one.sdcd", None, "analyze evidence --threads 1"),
    "journal": ("evidence/one.sdcj", f"v1/training/{LOG}", "checkpoint evidence"),
    "decision": ("evidence/decisions/one.sdca", None, "checkpoint evidence"),
    "trace": (
        "trace/rank00001.safetensors",
        "v1/replayed/golden/rank00001.safetensors",
        "compare trace trace",
    ),
    "health report": ("nodes/one.sdch", "health-v1.sdch", "fleet ingest nodes --ledger fleet.db"),
    "ledger": ("fleet.db", None, "fleet status --ledger fleet.db"),
    "settings": ("fleet.toml", None, "fleet status --config fleet.toml"),
    "inventory": ("servers.csv", "servers.csv", "fleet inventory --inventory servers.csv"),
    "runbook": ("books/one.md", None, "runbook --check --folder books"),
    "nccl-tests": ("run.txt", "health/nccl-tests-2.19.txt", "health fabric --nccl-tests run.txt"),
    "kernel log": ("kmsg", "health/kmsg.txt", "health watch --once --kernel-log kmsg"),
    "metrics": (
        "dcgm.txt",
        "health/dcgm.txt",
        "health watch --once --kernel-log none --dcgm dcgm.txt",
    ),
    "state": ("state.json", None, "health watch --once --kernel-log none --state state.json"),
}


def huge(path):
    path.touch()
    os.truncate(path, 3 << 30)


def nested(path):
    path.write_text('{"a":' + "[" * 500_000)


def commas(path):
    with path.open("a") as file:
        file.write("a," * (4 << 20))


@pytest.mark.parametrize("spoil", [huge, nested, commas])
@pytest.mark.parametrize("reader", READERS)
def test_it_ends_with_a_verdict_or_a_refusal(tmp_path, reader, spoil):
    name, sample, command = READERS[reader]
    shutil.copytree(DATA / "v1/training", tmp_path / "evidence")
    path = tmp_path / name
    path.parent.mkdir(exist_ok=True)
    if sample:
        shutil.copy(DATA / sample, path)
    spoil(path)
    env = {"SDCWATCH_NVML": str(tmp_path / "none")}

    result = run(*CAPS, BIN / "sdcwatch", *command.split(), status=None, cwd=tmp_path, env=env)

    said = result.stdout + result.stderr
    path.unlink()
    assert result.returncode in (0, 1, 2) and 0 < len(said) < 100_000, said[:1000]
    assert "bad_alloc" not in said and "not expected" not in said, said
