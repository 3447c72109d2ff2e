"""How soon a fault is proven, for each kind of kernel that a step launches, and for rare faults.

torchrun --standalone --nproc-per-node 3 bench/kernel_campaign.py [--seeds N] [--only TEXT]

The kinds come from a trace of a step, and not from anything that the verifier knows. Under cudasim,
`--only instructions` puts faults into instructions of the GPU. docs/figures.md has the method.
"""

import argparse
import collections
import contextlib
import json
import math
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import timing

# isort: split
import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sdcwatch
from sdcwatch._kernels.inductor import compiled_kernels

FAULTY = 1
CLEAN_STEPS = 32
RATE = 0.1
MOST_STEPS = 2000
LEAST_SHARE = 0.01


class Job:
    """Ranks train apart, since only what a rank computes matters here."""

    def __init__(self, name: str, device: torch.device) -> None:
        torch.manual_seed(dist.get_rank())
        self.device = device
        self.is_convolutional = name == "convnet"
        self.model: Any = (self._convnet() if self.is_convolutional else common.GPT()).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, foreach=False)
        self.call = torch.compile(self.model) if name == "compiled" else self.model
        self.batches = common.Batches(common.TEXT, dist.get_rank(), device)
        self.step()

    @staticmethod
    def _convnet() -> nn.Module:
        def stage(inputs: int, outputs: int) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]

        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(32, 10)
        return nn.Sequential(*stage(3, 16), nn.MaxPool2d(2), *stage(16, 32), *stage(32, 32), *head)

    def step(self) -> None:
        if self.is_convolutional:
            images = torch.randn(8, 3, 16, 16, device=self.device)
            loss = F.cross_entropy(self.call(images), torch.randint(10, (8,), device=self.device))
        else:
            tokens, targets = self.batches.next()
            loss = common.cross_entropy(self.call(tokens), targets)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()


class Trace(TorchDispatchMode):
    """Notes the ops that compute floating-point tensors."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        first = next((each for each in tree_leaves(result) if isinstance(each, torch.Tensor)), None)
        if first is not None and first.is_floating_point() and not func.is_view:
            self.names.add(func.name())
        return result


@dataclass
class Outcome:
    steps: int | None  # From the fault's start to the judge's proof.
    blames_wrongly: bool
    work: dict[str, float]  # The share of each kind.
    checks: dict[str, float]  # Of each kind in a step, on a healthy rank.


def program(*words: object) -> str:
    return subprocess.run([timing.PROGRAM, *map(str, words)], capture_output=True, text=True).stdout


def run(job: Job, fault: Callable[[], Any], most_steps: int, **options: Any) -> Outcome:
    """It trains until the faulty rank has its own proof. The result is rank 0's."""
    proofs: list[sdcwatch.Proof] = []
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        out = folder[0]
        options |= {"replicas": False, "max_capture_bytes": 0, "first_step": 0}
        watcher = sdcwatch.watch(
            job.model, job.optimizer, out=out, on_fault=proofs.append, **options
        )
        with watcher, contextlib.ExitStack() as stack:
            for step in range(-CLEAN_STEPS, most_steps):
                if step == 0 and dist.get_rank() == FAULTY:
                    stack.enter_context(fault())
                job.step()
                if step % 8 == 0:
                    dist.all_reduce(done := torch.tensor(len(proofs), device=job.device))
                    if done:
                        break
        dist.barrier()
        outcome = judge(out, step + CLEAN_STEPS + 1) if out == own else Outcome(None, False, {}, {})
        dist.barrier()
    return outcome


def judge(out: str, steps: int) -> Outcome:
    findings = json.loads(program("analyze", out, "--json"))["findings"]
    ours = [f for f in findings if f["check"] in ("recompute", "checkpointing")]
    firsts = [f["first_step"] for f in ours if f["grade"] == "proof" and f["rank"] == FAULTY]
    work: dict[str, float] = collections.defaultdict(float)
    checks: dict[str, float] = collections.defaultdict(float)
    for line in program("dump", out, "--rank=0").splitlines():
        if '"type":"kernel"' in line:
            row = json.loads(line)
            work[row["site"]] += row["work_ns"]
            checks[row["site"]] += (row["tried"] - row["failed"]) / steps
    total = sum(work.values())
    return Outcome(
        min(firsts) - CLEAN_STEPS + 1 if firsts else None,
        any(f["rank"] != FAULTY for f in ours),
        {name: time / total for name, time in work.items()},
        checks,
    )


def row(*cells: object) -> None:
    if dist.get_rank() == 0:
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def summary(outcomes: list[Outcome]) -> tuple[str, str, int]:
    steps = [each.steps for each in outcomes if each.steps is not None]
    median = str(statistics.median_low(steps)) if steps else ""
    return f"{len(steps)}/{len(outcomes)}", median, sum(each.blames_wrongly for each in outcomes)


def sites_of(name: str, job: Job) -> list[str]:
    if name == "compiled":
        return sorted({kernel.kind for kernel in compiled_kernels()})
    with Trace() as trace:
        job.step()
    return sorted(trace.names)


def by_kind(name: str, job: Job, seeds: int) -> None:
    shared = [run(job, contextlib.nullcontext, 200)]
    dist.broadcast_object_list(shared)
    [healthy] = shared
    sites = [s for s in sites_of(name, job) if healthy.work.get(s, 0) >= LEAST_SHARE]
    row(
        name,
        "healthy",
        f"{sum(healthy.work[site] for site in sites):.0%}",
        "",
        *summary([healthy]),
        "",
    )
    for site in sorted(sites, key=lambda site: -healthy.work[site]):
        # Both runs of a check can be struck. At a steady rate, 99% are met within 4.6 mean waits.
        implied = math.ceil(math.log(100) / (1 - (1 - RATE) ** 2) / healthy.checks[site])
        outcomes = [
            run(job, injector(site, rate=RATE, seed=seed), min(3 * implied, MOST_STEPS))
            for seed in range(1, seeds + 1)
        ]
        slowest = max(each.steps or 0 for each in outcomes)
        row(name, site, f"{healthy.work[site]:.0%}", implied, *summary(outcomes), slowest)


def injector(site: str, **fault: Any) -> Callable[[], Any]:
    return lambda: sdcwatch.faults.inject(site, **fault)


def rare(job: Job, rate: float, seeds: int, **options: Any) -> None:
    """The fault is in every kind at once, as in a unit that all of them use."""
    sites = sites_of("gpt", job)

    @contextlib.contextmanager
    def everywhere(seed: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, site in enumerate(sites):
                with contextlib.suppress(sdcwatch.ConfigError):  # It is made of other ops.
                    stack.enter_context(injector(site, rate=rate, seed=seed * 1000 + index)())
            yield

    outcomes = [
        run(job, lambda seed=seed: everywhere(seed), MOST_STEPS, **options)  # type: ignore[misc]
        for seed in range(1, seeds + 1)
    ]
    checks = sum(outcomes[0].checks.values())
    row(f"1 launch in {1 / rate:,.0f}", options or "", f"{checks:.1f}", *summary(outcomes))


def instructions(job: Job, seeds: int) -> None:
    import cudasim  # type: ignore[import-not-found]

    @contextlib.contextmanager
    def faulty(spec: str) -> Iterator[None]:
        cudasim.set_faults(spec)
        yield
        cudasim.set_faults()

    for op in ("op=fma,kernel=triton", "op=mul.f32,kernel=triton", "op=gemm", "op=aten"):
        specs = [f"{op},bit={14 + seed},rate=0.00001" for seed in range(seeds)]
        outcomes = [run(job, lambda spec=spec: faulty(spec), 64, verify=0.1) for spec in specs]  # type: ignore[misc]
        row(op, *summary(outcomes))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--only", default="gpt convnet compiled rare")
    arguments = options.parse_args()
    device = common.join_job()
    row(
        "job",
        "kind",
        "share of the work",
        "steps implied",
        "proven",
        "median steps",
        "wrong blames",
        "most steps",
    )
    for name in ("gpt", "convnet", "compiled"):
        if name in arguments.only:
            by_kind(name, Job(name, device), arguments.seeds)
    if "rare" in arguments.only:
        row("fault", "settings", "checks in a step", "proven", "median steps", "wrong blames")
        job = Job("gpt", device)
        for rate in (1e-2, 1e-4, 1e-6):
            rare(job, rate, arguments.seeds)
        rare(job, 1e-6, arguments.seeds, verify=1)
    if "instructions" in arguments.only:
        instructions(Job("compiled", device), arguments.seeds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
