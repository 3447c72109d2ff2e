"""Reads the counts that cudasim writes, and turns them into time on a nominal H100."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LAUNCH_SECONDS = 5e-6
BYTES_PER_SECOND = 3e12
FLOPS_PER_SECOND = 400e12


@dataclass(frozen=True)
class Kernel:
    name: str
    nbytes: float
    read_bytes: float
    flops: float
    is_digest: bool  # A scan that does no floating-point arithmetic.

    @staticmethod
    def of(line: dict[str, Any], shrink: int) -> "Kernel":
        """At the full size of a job that ran shrunk."""
        read, written = (line[f"global_{way}_bytes"] * shrink**2 for way in ("load", "store"))
        is_digest = (
            "scan_kernel" in line["kernel"] and line["thread_instructions_by_class"]["f32"] == 0
        )
        return Kernel(
            line["kernel"], read + written, read, line.get("flops", 0) * shrink**3, is_digest
        )

    @property
    def parts(self) -> tuple[float, float, float]:
        return LAUNCH_SECONDS, self.nbytes / BYTES_PER_SECOND, self.flops / FLOPS_PER_SECOND


@dataclass
class Step:
    kernels: list[Kernel] = field(default_factory=list)
    calls: Counter[str] = field(default_factory=Counter)
    waits: int = 0  # Calls in which the host waits for the GPU.

    @property
    def copies(self) -> int:
        return self.calls["cudaMemcpyAsync"] + self.calls["cudaMemsetAsync"]


def read_steps(path: Path, shrink: int = 1) -> dict[str, list[Step]]:
    """The work before each mark of the process that sets marks, by the mark's label."""
    with path.open() as file:
        marker = next(json.loads(line)["pid"] for line in file if '"type":"mark"' in line)
    steps: dict[str, list[Step]] = {}
    step, calls, waits = Step(), Counter[str](), 0
    with path.open() as file:
        for line in map(json.loads, file):
            if line["pid"] != marker or line["type"] == "process":
                continue
            if line["type"] != "mark":
                step.kernels.append(Kernel.of(line, shrink))
                continue
            all_waits = sum(n for name, n in line["blocking_calls"].items() if "sync" in name)
            step.calls, step.waits = Counter(line["api_calls"]) - calls, all_waits - waits
            calls, waits = Counter(line["api_calls"]), all_waits
            steps.setdefault(line["label"], []).append(step)
            step = Step()
    return steps
