"""A node under test: its NVML, its kernel log, and its health commands."""

import json
import os
from pathlib import Path

import pytest
from conftest import BIN, ROOT, run

SAMPLES = ROOT / "tests/data/health"
HEALTHY = {
    **{"ecc": 1, "corrected": 40, "uncorrected": 0, "sram": 0, "recovery": 0},
    **{"remap_pending": 0, "remap_failed": 0, "banks_low": 0, "banks_full": 0},
    **{"reasons": 4, "celsius": 60, "slowdown": 89, "power": 700000, "default_power": 700000},
    **{
        "generation": 5,
        "max_generation": 5,
        "width": 16,
        "max_width": 16,
        "replays": 9,
        "busy": 99,
    },
    **{
        "links": 18,
        "hopper_crc": 0,
        "hopper_recoveries": 0,
        "fabric": 3,
        "fabric_status": 0,
        "p2p": 0,
    },
}


def nvml_header() -> Path:
    """NVIDIA's nvml.h, as scripts/install-missing.sh installs it. Skips the test without it."""
    headers = sorted(ROOT.glob("build/nvml/targets/*/include/nvml.h"))
    if not headers:
        pytest.skip("NVIDIA's nvml.h is not there")
    return headers[0]


def build_stand_in(folder):
    headers = nvml_header().parent
    library = folder / "libnvml.so"
    source = ROOT / "tests/integration/nvml_stand_in.cpp"
    run("c++", "-std=c++20", "-shared", "-fPIC", "-isystem", headers, source, "-o", library)
    return library


class Node:
    def __init__(self, folder, library, uuids=("GPU-0", "GPU-1", "GPU-2")):
        self.folder = folder
        self.gpus = [HEALTHY | {"uuid": uuid, "bus": 0x1B + i} for i, uuid in enumerate(uuids)]
        self.env = {"SDCWATCH_NVML": str(library), "NVML_STATE": str(folder / "nvml")}
        self.env["SDCWATCH_NODE_ID"] = "gpu-7"
        self.log = folder / "kmsg"
        self.log.write_text("6,1,0,-;Linux version 6.8\n")
        self.set(0)

    def set(self, gpu, values=()):
        """A value of None is not supported."""
        self.gpus[gpu] |= values
        lines = [
            f"{index} {name} {value}\n"
            for index, each in enumerate(self.gpus)
            for name, value in each.items()
            if value is not None
        ]
        (self.folder / "next").write_text("".join(lines))
        os.replace(self.folder / "next", self.folder / "nvml")

    def health(self, *words, before=()):
        result = run(
            *before, BIN / "sdcwatch", "health", *words, "--json", status=None, env=self.env
        )
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        assert (
            result.returncode == {"passed": 0, "failed": 1, "incomplete": 2}[report["verdict"]]
        ), result.stderr
        return report

    def watch_words(self):
        paths = {
            "kernel-log": self.log,
            "state": self.folder / "state",
            "infiniband": self.folder / "ib",
        }
        return ["watch", *(f"--{name}={path}" for name, path in paths.items())]

    def watch(self, *more):
        return self.health(*self.watch_words(), "--once", *more)


def found(report, *fields):
    fields = fields or ("status", "check", "gpu_uuid")
    return [tuple(finding[field] for field in fields) for finding in report["findings"]]


def skips(report):
    return {c["check"]: c["detail"] for c in report["checks"] if c["status"] == "skipped"}
