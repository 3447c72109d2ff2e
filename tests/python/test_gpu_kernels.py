"""Triton's and Inductor's kernels, dropout and atomics, on a GPU."""

import gpus
import pytest
from jobs import PROGRAM, analyze, blamed, dump, run, slow

gpu_kernels = pytest.importorskip("gpu_kernels", reason="no Triton")


def replayed(out, *options):
    [kept] = (out / "captures").glob("*.safetensors")
    result = run(*gpus.command(PROGRAM, "replay", kept, "--runs", 2, *options), status=None)
    return result.stdout + result.stderr


def checked_kinds(out):
    return {row["site"] for row in dump(out, "kernel") if row["checked_ns"]}


def test_a_triton_kernel_is_repeated_on_copies_unless_it_takes_addresses(launch_on_gpus, out):
    assert launch_on_gpus(1, gpu_kernels.hand_written, out) == [[[28], [28], [28]]]

    verdict = analyze(out)
    assert verdict["findings"] == [] and "triton::accumulate" in checked_kinds(out)
    reasons = {each["name"]: each["reason"] for each in verdict["kernels"]["unverified"]}
    assert reasons["triton::through_a_table"] == "hidden_state"


def test_a_faulty_instruction_in_a_triton_kernel_is_proven(launch_on_gpus, out):
    gpus.need(simulator=True)
    launch_on_gpus(1, gpu_kernels.hand_written, out, "op=add.f32,kernel=accumulate,bit=30,count=1")

    assert blamed(out) == [("proof", "gpu", 0, 22, "triton::accumulate #0")]
    assert "its runs agree" in replayed(out, "--import", gpu_kernels.__file__)


@slow
def test_a_compiled_kernel_is_proven_and_replays_from_its_source(launch_on_gpus, out):
    launch_on_gpus(1, gpu_kernels.with_a_faulty_compiled_kernel, out)

    [(grade, _, _, step, site)] = blamed(out)
    assert (grade, step) == ("proof", 22) and site.startswith("inductor::triton_")
    assert "its runs agree" in replayed(out, "--run-source")


def test_dropout_and_atomics_change_no_bit_and_blame_nobody(launch_on_gpus, out):
    watched = launch_on_gpus(1, gpu_kernels.with_atomics, out)

    assert watched == launch_on_gpus(1, gpu_kernels.with_atomics, None)
    assert analyze(out)["findings"] == []
    kinds = " ".join(checked_kinds(out))
    for part in ("attention_backward", "native_dropout", "index_add_", "inductor::triton_"):
        assert part in kinds
    assert "tolerance" in {row["method"] for row in dump(out, "trial")}
