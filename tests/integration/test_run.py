"""`sdcwatch run` as a stand-in for its job. tests/python has it with PyTorch."""

import os
import pty
import signal
import subprocess
import sys
import uuid

import pytest
from conftest import BIN, analyze, sdcwatch

TRAIN = [
    BIN / "train_cpu",
    "--fault",
    "optimizer",
    "--faulty-rank",
    "2",
    "--faulty-step",
    "20",
    "--steps",
    "40",
]
ECHO_SIGNALS = """
import signal, sys
wanted = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2}
signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
print("ready", flush=True)
while (number := signal.sigwait(wanted)) != signal.SIGTERM:
    print(int(number), flush=True)
sys.exit(7)
"""


def start(out, *command, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(
        [BIN / "sdcwatch", "run", "--out", out, "--", *command], text=True, **pipes | options
    )


@pytest.mark.parametrize(
    ("script", "status"),
    [("true", 0), ("exit 42", 42), ("kill -SEGV $$", -11), ("kill -KILL $$", -9)],
)
def test_the_exit_status_is_the_jobs(tmp_path, script, status):
    sdcwatch("run", "--out", tmp_path, "--", "sh", "-c", script, status=status, cwd=tmp_path)


def test_a_command_that_cannot_start_has_a_shells_status(tmp_path):
    result = sdcwatch("run", "--out", tmp_path, "--", "no-such-program", status=127)

    assert result.stderr == "sdcwatch: cannot run no-such-program: No such file or directory\n"
    sdcwatch("run", "--out", tmp_path, "--", tmp_path, status=126)


@pytest.mark.parametrize(
    "arguments", [[], ["--"], ["torchrun", "train.py"], ["--outt", "x", "--", "true"]]
)
def test_a_missing_command_or_a_stray_argument_is_refused(arguments):
    assert "then -- and the job's command" in sdcwatch("run", *arguments, status=2).stderr


def test_the_job_gets_its_arguments_and_streams_untouched(tmp_path):
    words = ["[a,b]", "", "--out", "--", "-h", "a b", "$HOME", "'"]
    script = 'cat; printf "<%s>" "$SDCWATCH_OUT" "$@"'

    result = sdcwatch(
        "run", "--out", "here", "--", "sh", "-c", script, "sh", *words, input="in", cwd=tmp_path
    )

    assert result.stdout == "in" + "".join(f"<{word}>" for word in [tmp_path / "here", *words])
    assert "no evidence reached" in result.stderr


def test_signals_reach_the_job(tmp_path):
    with start(tmp_path, sys.executable, "-c", ECHO_SIGNALS) as job:
        assert job.stdout.readline() == "ready\n"
        for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            job.send_signal(number)
            assert int(job.stdout.readline()) == number
        job.terminate()
        assert job.wait() == 7


def test_a_signal_to_the_whole_group_reaches_the_job_once(tmp_path):
    with start(tmp_path, sys.executable, "-c", ECHO_SIGNALS, start_new_session=True) as job:
        assert job.stdout.readline() == "ready\n"
        for _ in range(3):
            os.killpg(job.pid, signal.SIGUSR1)
            assert int(job.stdout.readline()) == signal.SIGUSR1
            job.send_signal(signal.SIGUSR2)
            assert int(job.stdout.readline()) == signal.SIGUSR2
        job.terminate()
        assert (job.stdout.read(), job.wait()) == ("", 7)


def test_ctrl_c_reaches_the_job_once(tmp_path):
    keyboard, terminal = pty.openpty()

    def take_terminal():
        os.close(os.open(os.ttyname(terminal), os.O_RDWR))

    options = {"start_new_session": True, "preexec_fn": take_terminal, "pass_fds": [terminal]}
    with start(tmp_path, sys.executable, "-c", ECHO_SIGNALS, **options) as job:
        assert job.stdout.readline() == "ready\n"
        job.send_signal(signal.SIGSTOP)  # So that a second one could not merge with the first.
        os.write(keyboard, b"\x03")
        assert int(job.stdout.readline()) == signal.SIGINT
        job.send_signal(signal.SIGCONT)
        job.terminate()
        assert (job.stdout.read(), job.wait()) == ("", 7)


def test_findings_are_printed_while_the_job_runs(tmp_path):
    with start(tmp_path, "sh", "-c", '"$@" >/dev/null; read line', "sh", *TRAIN) as job:
        assert job.stderr.readline().startswith("proof at step 20: rank 2")
        output, errors = job.communicate("\n")

    assert (output, job.returncode) == ("", 0)
    assert [path.name for path in tmp_path.glob(".run-*")] == []


def test_the_job_outlives_its_judge(tmp_path):
    with start(
        tmp_path, "sh", "-c", 'echo $$; "$@" >/dev/null; read line; exit 5', "sh", *TRAIN
    ) as job:
        shell = job.stdout.readline().strip()
        job.stderr.readline()
        with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
            for helper in set(children.read().split()) - {shell}:
                os.kill(int(helper), signal.SIGKILL)
        job.communicate("\n")

    assert job.returncode == 5


def test_only_this_job_is_judged_in_a_folder_that_has_others(tmp_path):
    sdcwatch("run", "--out", tmp_path, "--", *TRAIN, env={"SDCWATCH_JOB_ID": "old"})

    result = sdcwatch(
        "run", "--out", tmp_path, "--", TRAIN[0], "--steps", "20", env={"SDCWATCH_JOB_ID": "new"}
    )

    assert result.stderr.startswith("verdict: clean (job new, 4 ranks, 20 steps)")


def test_disabled_it_only_runs_the_command(tmp_path):
    result = sdcwatch(
        "run",
        "--",
        "sh",
        "-c",
        'echo "<$SDCWATCH_AUTO>"',
        env={"SDCWATCH_DISABLE": "1"},
        cwd=tmp_path,
    )

    assert (result.stdout, result.stderr) == ("<>\n", "")


def test_launches_with_torchruns_own_ids_are_attempts_of_one_job(tmp_path):
    job = ("run", "--out", tmp_path, "--", BIN / "train_cpu", "--steps", "20")
    fault = ("--fault", "optimizer", "--faulty-rank", "2", "--faulty-step", "12")
    sdcwatch(*job, *fault, env={"TORCHELASTIC_RUN_ID": str(uuid.uuid4())})
    sdcwatch(*job, env={"TORCHELASTIC_RUN_ID": str(uuid.uuid4()), "SDCWATCH_FIRST_STEP": "16"})

    verdict = analyze(tmp_path)
    assert verdict["attempts"] == 2 and (verdict["last_clean_step"] or 0) < 12
    assert "before the latest restart" in sdcwatch("analyze", tmp_path, status=1).stdout


def test_the_judge_stops_a_job_that_asks_for_it_after_one_step_on_all_ranks(tmp_path):
    job = [BIN / "train_cpu", "--ranks", "8", "--faulty-rank", "5", "--faulty-step", "10"]
    env = {"SDCWATCH_ON_FAULT": "stop", "SDCWATCH_VERIFY": "0.2"}

    result = sdcwatch("run", "--out", tmp_path, "--", *job, "--steps", "100000", env=env)

    steps = [line.split()[-1] for line in result.stdout.splitlines() if "stops after" in line]
    assert steps == steps[:1] * 8 != []
    assert ": rank 5 on" in result.stderr and "gap" not in result.stderr


@pytest.mark.parametrize(("fault", "scans_all"), [("optimizer", True), ("gemm", False)])
def test_a_replicas_mismatch_has_the_job_scan_all_its_collectives(tmp_path, fault, scans_all):
    job = [BIN / "train_cpu", "--fault", fault, "--faulty-rank", "2", "--faulty-step", "10"]
    env = {"SDCWATCH_ON_FAULT": "stop", "SDCWATCH_VERIFY": "0.2"}

    sdcwatch("run", "--out", tmp_path, "--", *job, "--steps", "100000", env=env)

    [control] = tmp_path.glob(".control-*")
    orders = {line.split()[1] for line in control.read_text().splitlines()}
    assert "proof" in orders and ("scan" in orders) == scans_all
