"""Real training processes, judged by the real program."""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import BIN, BUILD, analyze, blamed, dump, gaps, run, sdcwatch

FAULT = ["--fault", "optimizer", "--faulty-rank", "2", "--faulty-step", "12"]
KILLS = 100 if os.environ.get("SLOW_TESTS") else 6


def train(out, *options, **keywords):
    return run(BIN / "train_cpu", "--out", out, "--steps", "60", *options, **keywords)


@contextlib.contextmanager
def started(*command):
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def endless_job(out, *options):
    return started(BIN / "train_cpu", "--out", out, "--steps", "100000", *options)


def follower(out):
    return started(BIN / "sdcwatch", "analyze", out, "--follow", "--json", "--interval", "0.05")


@pytest.fixture(scope="module")
def unwatched(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unused"), "--watch", "0").stdout


def test_a_healthy_run_is_clean_and_watching_changes_no_bit(tmp_path, unwatched):
    assert train(tmp_path).stdout == unwatched
    verdict = analyze(tmp_path)
    assert (verdict["verdict"], verdict["ranks"], verdict["steps"]) == ("clean", 4, 60)
    assert verdict["last_clean_step"] == 59


def test_a_faulty_run_names_the_rank_and_the_step(tmp_path):
    train(tmp_path, *FAULT, env={"SDCWATCH_NODE_ID": "n7"})
    verdict = analyze(tmp_path)
    assert blamed(verdict) == [("proof", "gpu", 2, 12)]
    assert verdict["findings"][0]["node_id"] == "n7"
    assert verdict["last_clean_step"] == 11
    assert "step 12: rank 2 on node n7" in sdcwatch("analyze", tmp_path, status=1).stdout


@pytest.mark.parametrize("disk", ["full", "stalled"])
def test_a_bad_disk_costs_each_rank_one_warning_and_no_training(tmp_path, unwatched, disk):
    result = train(
        tmp_path, env={"LD_PRELOAD": str(BUILD / "lib/libbad_disk.so"), "BAD_DISK": disk}
    )
    assert result.stdout == unwatched
    assert sorted(line.split(":")[2] for line in result.stderr.splitlines()) == [
        f" rank {r}" for r in range(4)
    ]
    verdict = analyze(tmp_path)
    assert verdict["verdict"] == "unknown"
    assert 0 < verdict["last_clean_step"] < 59


def test_an_unwritable_folder_costs_no_training(tmp_path, unwatched):
    (tmp_path / "file").touch()
    result = train(tmp_path / "file/evidence")
    assert result.stdout == unwatched
    assert result.stderr.count("warning") == 4


def test_a_job_killed_and_restarted_keeps_both_attempts(tmp_path):
    with endless_job(tmp_path, *FAULT):
        while sum(log.stat().st_size > 20000 for log in tmp_path.rglob("*.sdcw")) < 4:
            time.sleep(0.2)
    killed = analyze(tmp_path)
    assert blamed(killed) == [("proof", "gpu", 2, 12)]
    assert gaps(killed) == {"not_closed"}

    train(tmp_path)
    verdict = analyze(tmp_path)
    assert verdict["findings"] == killed["findings"]
    assert (verdict["attempts"], verdict["last_clean_step"]) == (2, 59)
    assert {row["attempt"] for row in dump(tmp_path) if row["type"] == "closed"} == {1}


def test_ranks_that_are_killed_at_random_moments_leave_no_numeric_finding(tmp_path):
    moments = random.Random(1)
    for attempt in range(KILLS):
        settings = ("env", f"SDCWATCH_ATTEMPT={attempt}", "SDCWATCH_MAX_LOG_BYTES=65536")
        with started(*settings, BIN / "train_cpu", "--out", tmp_path, "--steps", "100000") as job:
            time.sleep(moments.uniform(0, 1))
            ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
            os.kill(int(moments.choice(ranks or [job.pid])), signal.SIGKILL)
            time.sleep(moments.uniform(0, 0.1))
    train(tmp_path, env={"SDCWATCH_ATTEMPT": str(KILLS)})

    verdict = analyze(tmp_path)
    assert [finding for finding in verdict["findings"] if finding["kind"] == "numeric"] == []
    assert verdict["last_clean_step"] == 59 and "not_closed" in gaps(verdict)


def test_follow_reports_while_the_job_runs_and_gives_a_verdict_on_ctrl_c(tmp_path):
    with follower(tmp_path / "out") as judge, endless_job(tmp_path / "out", *FAULT) as job:
        finding = json.loads(judge.stdout.readline())["finding"]
        assert job.poll() is None
        judge.send_signal(signal.SIGINT)
        verdict = json.loads(judge.stdout.readline())
        assert judge.wait() == 1
    assert (finding["rank"], finding["first_step"]) == (2, 12)
    assert verdict["findings"] == [finding]


def test_follow_ends_with_the_job_across_segments(tmp_path):
    with follower(tmp_path) as judge:
        train(tmp_path, env={"SDCWATCH_MAX_LOG_BYTES": "65536"})
        verdict = json.loads(judge.communicate(timeout=300)[0])
    assert len(list(tmp_path.rglob("*.sdcw"))) > 8
    assert verdict["verdict"] == "clean"
    assert verdict == analyze(tmp_path)


def test_a_step_that_outlasts_the_patience_makes_no_rank_late(tmp_path):
    train(tmp_path)
    logs = {log: log.read_bytes() for log in sorted(tmp_path.rglob("*.sdcw"))}
    for log, content in logs.items():
        log.write_bytes(content[:400])  # Within the first step.
    command = [BIN / "sdcwatch", "analyze", tmp_path, "--follow", "--json"]
    with started(*command, "--interval", "0.02", "--patience", "3") as judge:
        time.sleep(3.5)
        for log, content in logs.items():  # Each rank flushes in its own time.
            with log.open("ab") as file:
                file.write(content[400:])
            time.sleep(0.1)
        assert json.loads(judge.communicate(timeout=300)[0])["gaps"] == []


def test_follow_goes_on_without_a_silent_rank(tmp_path):
    train(tmp_path, *FAULT)
    log = next(tmp_path.rglob("rank00000-*"))
    log.write_bytes(log.read_bytes()[:3000])
    command = [BIN / "sdcwatch", "analyze", tmp_path, "--follow", "--json"]
    with started(*command, "--interval", "0.05", "--patience", "0.2") as judge:
        assert json.loads(judge.stdout.readline())["finding"]["rank"] == 2
        judge.terminate()
        assert gaps(json.loads(judge.stdout.readline())) == {"fell_behind", "not_closed"}
