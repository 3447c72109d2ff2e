"""Each way to train on GPUs, with NCCL: healthy, and with one faulty card."""

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass

import gpu_jobs
import gpus
import megatron_jobs
import pytest
from gpu_jobs import SETTINGS, STEPS, Fault
from jobs import analyze, complaints_in, slow, weights_in

FAULTY_STEP = 3


@dataclass
class Layout:
    job: Callable
    arguments: tuple = ()
    ranks: int = 2
    package: str = "torch"
    is_graphed: bool = False

    def run(self, launch, env, fault=None):
        """Gives the UUIDs of the ranks' GPUs."""
        if importlib.util.find_spec(self.package) is None:
            pytest.skip(f"needs {self.package}")
        return launch(self.ranks, gpu_jobs.train, self.job, self.arguments, fault, env=env)


def example(name, *arguments, **options):
    package = name if name in ("megatron", "deepspeed") else "torch"
    return Layout(gpu_jobs.example, (f"train_{name}.py", *arguments), package=package, **options)


QUICK = {
    "ddp": example("ddp", ranks=3),
    "fsdp2": example("fsdp"),
    "megatron": example("megatron"),
    "deepspeed-zero-2": example("deepspeed", "--stage", 2),
    "compiled-blocks": Layout(gpu_jobs.compiled_blocks),
    "graph-per-step": Layout(gpu_jobs.graph_per_step, ranks=3, is_graphed=True),
}
SLOW = {
    "fsdp1": example("fsdp", "--version", 1),
    "hsdp": example("fsdp", "--replicas", 2, ranks=4),
    "dtensor": example("tensor_parallel"),
    "megatron-tp": example("megatron", "--tensor-parallel", 2),
    "megatron-pp": example("megatron", "--pipeline-parallel", 2, ranks=4),
    "megatron-sharded": example(
        "megatron", "--distributed-optimizer", "--overlap", "--dtype", "bf16"
    ),
    "megatron-fsdp": example(
        "megatron",
        *("--fsdp", "optim_grads_params"),
        *("--fsdp-version", 2 if megatron_jobs.release() >= (0, 21) else 1),
    ),
    "deepspeed-zero-3": example("deepspeed", "--stage", 3, "--dtype", "bf16"),
    "compiled-model": Layout(gpu_jobs.compiled_model, ("default",)),
    "compiled-graphs": Layout(gpu_jobs.compiled_model, ("reduce-overhead",), is_graphed=True),
    "graph-per-layer": Layout(gpu_jobs.graph_per_layer, is_graphed=True),
}
each_layout = pytest.mark.parametrize(
    "layout",
    [
        pytest.param(layout, id=name, marks=slow if name in SLOW else ())
        for name, layout in (QUICK | SLOW).items()
    ],
)


@each_layout
def test_watching_changes_no_bit_and_a_healthy_run_is_clean(launch_on_gpus, out, layout):
    layout.run(launch_on_gpus, {"SDCWATCH_DISABLE": 1, "SDCWATCH_OUT": out})
    unwatched = weights_in(launch_on_gpus.output)
    assert len(unwatched) == layout.ranks and "nan" not in "".join(unwatched) and not out.exists()

    layout.run(launch_on_gpus, SETTINGS | {"SDCWATCH_OUT": out})

    assert weights_in(launch_on_gpus.output) == unwatched
    assert complaints_in(launch_on_gpus.output) == []
    verdict = analyze(out)
    assert (verdict["findings"], verdict["steps"]) == ([], STEPS)
    assert "graph" not in [kernel["reason"] for kernel in verdict["kernels"]["unverified"]]
    assert verdict["gaps"] == []
    assert verdict["coverage"]["conservation"]["checked"] > 0


def findings_on(kind, layout, launch, out, by_simulator, **settings):
    """Runs a job whose last rank is faulty, and gives each (grade, check, component) that names it.

    None may name another rank or GPU, or an earlier step. Two replicas that differ name neither.
    """
    fault = Fault(kind, layout.ranks - 1, FAULTY_STEP, by_simulator)

    uuids = layout.run(launch, SETTINGS | settings | {"SDCWATCH_OUT": out}, fault)

    findings = analyze(out)["findings"]
    placed = [f for f in findings if (f["check"], f["component"]) != ("replica", "unplaced")]
    assert len(set(uuids)) == layout.ranks
    assert {(f["rank"], f["gpu_uuid"]) for f in placed} == {(fault.rank, uuids[fault.rank])}
    assert min(f["first_step"] for f in findings) >= FAULTY_STEP
    return {(f["grade"], f["check"], f["component"]) for f in placed}


@each_layout
def test_a_faulty_gemm_is_found_on_its_rank_and_gpu(launch_on_gpus, out, layout):
    found = findings_on("gemm", layout, launch_on_gpus, out, gpus.simulated())

    assert ("proof", "recompute", "gpu") in found


ONE_BIT = {
    "optimizer": ("proof", "replica", "gpu"),
    "collective": ("proof", "conservation", "path"),
}


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("optimizer", "ddp"),
        ("collective", "ddp"),
        ("optimizer", "graph-per-step"),
        pytest.param("collective", "graph-per-step", marks=slow),
    ],
)
def test_one_wrong_bit_is_proven_without_verifying(launch_on_gpus, out, kind, name):
    layout = QUICK[name]
    gpus.need(simulator=layout.is_graphed)  # No drill reaches into a graph.

    found = findings_on(kind, layout, launch_on_gpus, out, gpus.simulated(), SDCWATCH_VERIFY=0)

    assert found == {ONE_BIT[kind]}


@slow
@pytest.mark.parametrize(
    ("kind", "name"),
    [("gemm", "ddp"), ("gemm", "graph-per-step"), ("optimizer", "ddp")],
)
def test_the_drills_that_real_gpus_get_are_found_too(launch_on_gpus, out, kind, name):
    gpus.need(3, simulator=True)

    found = findings_on(kind, QUICK[name], launch_on_gpus, out, by_simulator=False)

    assert ONE_BIT.get(kind, ("proof", "recompute", "gpu")) in found
