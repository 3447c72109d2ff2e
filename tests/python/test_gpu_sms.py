"""A GPU as its own reference: sets of its SMs name the faulty one."""

import json

import gpus
import pytest
from jobs import PROGRAM, analyze, run

gpu_graphs = pytest.importorskip("gpu_graphs", reason="no Triton")

SMS = 16
TRANSIENT_GEMM = "op=gemm,sm=5,bit=3,rate=0.002"


@pytest.fixture(scope="module")
def launch():
    gpus.need(simulator=True)
    launcher = gpus.Launcher("torch._dynamo", "gpu_graphs", devices=1, sms=SMS)
    yield launcher
    launcher.close()


@pytest.fixture(scope="module")
def gemm_job(launch, tmp_path_factory):
    out = tmp_path_factory.mktemp("gemm")
    launch(1, gpu_graphs.with_a_faulty_sm, out, TRANSIENT_GEMM, 14)
    return out


def program(*words, faults=()):
    return run(*gpus.command(PROGRAM, *words, faults=faults, sms=SMS), status=None)


def test_a_running_job_names_the_sms_of_a_kernel_whose_blocks_wait_for_none(launch, out):
    launch(1, gpu_graphs.with_a_faulty_sm, out, "op=aten,kernel=tanh,sm=11,bit=3,rate=0.002")

    [finding] = analyze(out)["findings"]
    assert finding["grade"] == "proof" and "among SMs 10, 11," in finding["detail"]


def test_a_gemm_is_left_to_diagnose_which_needs_no_second_gpu(gemm_job, tmp_path):
    assert "may need the whole GPU" in analyze(gemm_job)["findings"][0]["detail"]

    program("diagnose", gemm_job, "--runs", 2, faults=[TRANSIENT_GEMM])

    [replay] = [f for f in analyze(gemm_job)["findings"] if f["check"] == "replay"]
    assert replay["grade"] == "proof" and "among SMs 4, 5," in replay["detail"]
    run(PROGRAM, "fleet", "ingest", gemm_job, "--ledger", tmp_path / "fleet.db", status=None)
    assert b"among SMs 4, 5," in b"".join(path.read_bytes() for path in tmp_path.iterdir())


@pytest.mark.parametrize(
    ("faults", "verdict", "sms"),
    [(["op=gemm,sm=14,bit=3,rate=1"], "hardware", [14, 15]), ([], "not_comparable", [])],
)
def test_a_fault_that_repeats_exactly_is_convicted_and_a_sound_card_is_not(
    gemm_job, faults, verdict, sms
):
    kept = min((gemm_job / "captures").glob("rank*.safetensors"))

    answer = json.loads(program("replay", kept, "--runs", 2, "--json", faults=faults).stdout)

    assert (answer["verdict"], answer["results"][0]["sms"]) == (verdict, sms)
