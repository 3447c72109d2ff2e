"""Four-rank NCCL jobs, on four GPUs or else under cudasim. Faults and counts always need that."""

import functools
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import (
    BIN,
    BUILD,
    CUDASIM,
    ROOT,
    analyze,
    blamed,
    dump,
    gaps,
    gpu_count,
    needs_cuda,
    needs_cudasim,
    run,
    sdcwatch,
)
from servers import eventually

pytestmark = needs_cuda

SHIM = BUILD / "lib/libsdcwatch_preload.so"
MANNERS = [
    "plain",
    "in-place",
    "grouped",
    "split",
    "non-blocking",
    "non-blocking-grouped",
    "non-blocking-split",
    "non-blocking-watchdog",
    "graph",
]
# The program, and whether the shim is preloaded.
HOOKS = {
    "wrappers": ("nccl_job_wrapped", False),
    "shim": ("nccl_job_plain", True),
    "shim with the program's monitor": ("nccl_job_monitored", True),
    "shim and wrappers": ("nccl_job_wrapped", True),
}


def simulate(*arguments, **options):
    if not CUDASIM.exists():
        pytest.skip("cudasim is not there")
    return run(CUDASIM, "--delay-us", "300", *arguments, **options)


def on_four_gpus(*command, preload, options=(), env=None):
    # Two threads that poll race within the real NCCL.
    if not options and gpu_count() >= 4 and "non-blocking-watchdog" not in command:
        return run(*command, env=(env or {}) | {"LD_PRELOAD": str(SHIM) if preload else ""})
    return simulate(*options, *(["--preload", SHIM] if preload else []), *command, env=env)


def job(out, hook, manner, *options, per_step=11):
    program, preload = HOOKS[hook]
    env = {"SDCWATCH_OUT": str(out), "SDCWATCH_STEP_COLLECTIVES": str(per_step)}
    return on_four_gpus(BIN / program, manner, preload=preload, options=options, env=env)


@functools.cache
def unwatched(manner):
    return on_four_gpus(BIN / "nccl_job_plain", manner, preload=False).stdout


@pytest.mark.parametrize("manner", MANNERS)
@pytest.mark.parametrize("hook", HOOKS)
def test_every_call_is_checked_once_and_changes_no_bit(tmp_path, hook, manner):
    result = job(tmp_path, hook, manner)
    assert (result.stdout, result.stderr) == (unwatched(manner), "")
    verdict = analyze(tmp_path)
    assert (verdict["verdict"], verdict["ranks"], verdict["steps"]) == ("clean", 4, 4)
    assert verdict["coverage"]["conservation"] == {"reachable": 1, "checked": 1}
    outputs = [row for row in dump(tmp_path) if row["type"] == "output"]
    assert sum(row["operation"] == "all_reduce" for row in outputs) == 4 * 4 * 4


@pytest.mark.parametrize(
    ("call", "site", "rank", "elements_per_step"),
    [
        ("ncclAllReduce", "all_reduce #0", 2, 4 * 515),
        ("ncclAllGather", "all_gather #6", 0, 4 * 515),
        ("ncclBroadcast", "broadcast #7", 3, 515),
        ("ncclAlltoAll", "all_to_all #8", 2, 4 * 515),
        ("ncclGather", "gather #9", 1, 4 * 515),
        ("ncclScatter", "scatter #10", 2, 515),
        ("ncclRecv", "recv #0", 2, 515),
    ],
)
@pytest.mark.parametrize(
    ("hook", "manner"), [("wrappers", "graph"), ("shim", "non-blocking-grouped")]
)
def test_one_flipped_bit_names_the_receiver_and_the_call(
    tmp_path, hook, manner, call, site, rank, elements_per_step
):
    fault = (
        f"op=nccl,rank={rank},kernel={call},bit=0,rate=1,skip={2 * elements_per_step + 9},count=1"
    )
    job(tmp_path, hook, manner, "--fault", fault)
    verdict = analyze(tmp_path)
    assert blamed(verdict) == [("proof", "path", rank, 2)]
    assert verdict["findings"][0]["site"] == f"{site} on nccl0"


def test_a_gross_error_in_a_reduce_scatter_is_suspected(tmp_path):
    job(
        tmp_path,
        "wrappers",
        "plain",
        "--fault",
        "op=nccl,rank=1,kernel=ncclReduceScatter,bit=31,rate=1,skip=515,count=50",
    )
    assert blamed(analyze(tmp_path)) == [("suspicion", "unplaced", None, 1)]


@pytest.mark.parametrize("manner", ["overlap", "two-streams"])
def test_calls_of_a_group_that_share_a_buffer_or_join_streams_are_left_out(tmp_path, manner):
    job(tmp_path, "wrappers", manner)
    verdict = analyze(tmp_path)
    assert verdict["verdict"] == "clean"
    assert verdict["coverage"]["conservation"]["checked"] < 1


def test_with_one_queue_to_the_gpu_only_the_steps_stream_is_scanned(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    job(tmp_path, "wrappers", "plain")
    assert analyze(tmp_path)["verdict"] == "clean"
    # Which stream that is shows when the first step ends.
    assert {row["step"] for row in dump(tmp_path) if row["type"] == "output"} == {1, 2, 3}


def test_communicators_that_all_have_one_id_are_a_gap(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_COMM_ID", "127.0.0.1:29517")
    assert "NCCL_COMM_ID" in job(tmp_path, "wrappers", "plain").stderr
    assert analyze(tmp_path)["verdict"] == "unknown"


@pytest.mark.parametrize("hook", ["wrappers", "shim"])
def test_what_an_abort_leaves_behind_is_a_gap_and_no_finding(tmp_path, hook):
    job(tmp_path, hook, "abort")
    verdict = analyze(tmp_path)
    assert blamed(verdict) == []
    assert "not_recorded" in gaps(verdict)


def test_a_rank_that_starts_watching_late_still_matches_its_peers(tmp_path):
    job(tmp_path, "wrappers", "late")
    verdict = analyze(tmp_path)
    assert blamed(verdict) == []
    assert verdict["coverage"]["conservation"]["checked"] > 0.75


def test_after_a_device_reset_the_shim_stops_and_the_job_goes_on(tmp_path):
    assert job(tmp_path, "shim", "one-process-twice").stderr.count("the GPU was reset") == 4
    assert gaps(analyze(tmp_path)) == {"not_recorded"}


@pytest.mark.parametrize("manner", ["plain", "non-blocking"])
def test_nccl_may_call_back_through_the_shim(tmp_path, manner):
    reentrant = BUILD / "lib/libreentrant_nccl.so"
    job(tmp_path, "shim and wrappers", manner, "--preload", reentrant)
    assert analyze(tmp_path)["verdict"] == "clean"


def test_the_shim_finds_an_nccl_that_is_not_in_the_global_scope():
    script = """if True:
        import ctypes, sys
        ctypes.CDLL(sys.argv[1], ctypes.RTLD_LOCAL)
        print(ctypes.CDLL(None).ncclGroupSimulateEnd(None))
    """
    library = BUILD / "lib/libreentrant_nccl.so"
    assert run(sys.executable, "-c", script, library, env={"LD_PRELOAD": str(SHIM)}).stdout == "6\n"


def test_the_shim_watches_one_thread_with_four_gpus(tmp_path):
    job(
        tmp_path,
        "shim",
        "one-process",
        "--fault",
        "op=nccl,rank=3,bit=1,rate=1,skip=600,count=1",
        per_step=1,
    )
    verdict = analyze(tmp_path)
    assert blamed(verdict) == [("proof", "path", 3, 1)]
    assert verdict["findings"][0]["pci_address"] == "0000:13:00.0"
    assert verdict["gaps"] == []


@pytest.mark.parametrize(
    ("command", "gap"),
    [
        (["nccl_job_newer"], None),
        (["nccl_job_newer", "put"], "ncclPutSignal writes"),
        (["nccl_job_unknown"], "uses ncclShuffle"),
    ],
)
def test_the_shim_records_newer_collectives_and_any_other_call_is_a_gap(tmp_path, command, gap):
    env = {"SDCWATCH_OUT": str(tmp_path), "SDCWATCH_STEP_COLLECTIVES": "1"}

    result = simulate("--preload", SHIM, BIN / command[0], *command[1:], env=env)

    verdict = analyze(tmp_path)
    assert verdict["findings"] == [] and verdict["coverage"]["conservation"]["checked"] > 0
    assert bool(verdict["gaps"]) == bool(gap) and (gap or "") in result.stderr


def test_a_bad_variable_costs_the_shim_a_warning_and_not_the_job(tmp_path):
    result = job(tmp_path, "shim", "plain", per_step="many")
    assert result.stdout == unwatched("plain")
    assert result.stderr.count("SDCWATCH_STEP_COLLECTIVES must be a whole number") == 4


def test_the_shim_leaves_a_program_without_nccl_alone():
    assert run("sh", "-c", "echo ok", env={"LD_PRELOAD": str(SHIM)}).stdout == "ok\n"


def test_the_cuda_example_names_the_faulty_gpu_and_adds_no_blocking_call(tmp_path):
    def train(steps, watch):
        stats = tmp_path / f"stats-{steps}-{watch}"
        options = [
            "--steps",
            str(steps),
            "--watch",
            str(watch),
            "--faulty-rank",
            "1",
            "--fault",
            "optimizer",
            "--faulty-step",
            "3",
        ]
        result = simulate(
            "--stats", stats, BIN / "train_cuda", "--out", tmp_path / str(steps), *options
        )
        rows = map(json.loads, stats.read_text().splitlines())
        return result.stdout, sum(sum(row.get("blocking_calls", {}).values()) for row in rows)

    (watched, calls), (plain, plain_calls) = train(6, 1), train(6, 0)
    assert watched == plain
    assert calls - plain_calls == train(2, 1)[1] - train(2, 0)[1]
    verdict = analyze(tmp_path / "6")
    assert blamed(verdict) == [("proof", "gpu", 1, 3)]
    assert verdict["findings"][0]["pci_address"] == "0000:11:00.0"


@needs_cudasim
def test_a_gpus_clock_times_the_steps_and_a_stopped_rank_is_named(tmp_path):
    words = (CUDASIM, BIN / "train_cuda", "--out", tmp_path, "--ranks", "3", "--steps", "100000")

    def rows(kind, rank=0):
        lines = sdcwatch("dump", tmp_path, "--rank", str(rank), status=None).stdout.splitlines()
        return [row for row in map(json.loads, lines) if row["type"] == kind]

    with subprocess.Popen(words, start_new_session=True) as launcher:
        try:
            pace = eventually(lambda: rows("pace"))[0]
            # So that its log does not end with a pulse from a slow first step.
            eventually(lambda: rows("pace", rank=1))
            ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            os.kill(int(ranks[-2]), signal.SIGSTOP)
            [finding] = eventually(lambda: analyze(tmp_path)["findings"])
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)

    assert 0 < pace["waited_us"] < pace["step_us"]
    assert (finding["kind"], finding["component"], finding["rank"]) == ("hang", "node", 1)


def test_every_byte_is_loaded_once_in_coalesced_16_byte_loads(tmp_path):
    simulate("--stats", tmp_path / "stats", BIN / "bench_gpu_scan", "--once")
    launch = json.loads((tmp_path / "stats").read_text().splitlines()[0])
    size = 4 << 20
    # The little that is left is the blocks' partial results.
    assert size <= launch["global_load_bytes"] < 1.002 * size
    assert size <= launch["global_load_sectors"] * 32 < 1.003 * size
    assert size <= launch["global_load_requests"] * 512 < 1.02 * size


@pytest.mark.skipif(not shutil.which("cuobjdump"), reason="cuobjdump is not there")
def test_the_hot_loop_keeps_its_count_of_instructions_and_does_not_spill():
    report = run(
        sys.executable, ROOT / "bench/hot_loop.py", BUILD / "tests/cuda/liball_kernels.a"
    ).stdout
    assert [line.split(":")[0] for line in report.splitlines()] == ["sm_80", "sm_90", "sm_100"]
