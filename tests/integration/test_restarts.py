"""Where `sdcwatch run --restarts` puts a job. tests/python has the way back to a checkpoint."""

import json
import os
import shlex
import subprocess

import pytest
from conftest import BIN, run, sdcwatch
from servers import cluster, eventually

# Two ranks on node n0, which call their cards n0-card0 and n0-card1. The second is faulty.
FAULTY = [BIN / "train_cpu", "--ranks", "2", "--nodes", "n0", "--faulty-rank", "1"]
FAULTY += ["--faulty-step", "30", "--steps", "100000000"]
ON_N0 = {"SDCWATCH_JOB_ID": "job", "SDCWATCH_NODE_ID": "n0", "SDCWATCH_VERIFY": "1"}
SHOW = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES" "$@"', "sh"]


def restarting(out, *command, restarts=1, env=None, status=0):
    words = ("run", "--restarts", str(restarts), "--out", out, "--", *command)
    return sdcwatch(*words, env=ON_N0 | (env or {}), status=status)


@pytest.fixture(scope="module")
def proven(tmp_path_factory):
    """A folder with a proof against n0-card1, and no checkpoint."""
    out = tmp_path_factory.mktemp("proven")
    sdcwatch("run", "--out", out, "--", *FAULTY, env=ON_N0 | {"SDCWATCH_ON_FAULT": "stop"})
    return out


@pytest.fixture
def out(proven, tmp_path):
    run("cp", "-a", proven, tmp_path / "evidence")
    return tmp_path / "evidence"


@pytest.mark.parametrize(
    ("cards", "words", "shown"),
    [
        ("n0-card0,n0-card1,spare", ["{gpus}"], "n0-card0,spare 2"),
        ("n0-card1,n0-card0,a,b", [], "b,n0-card0,a"),
        ("a,b", ["--to={checkpoint}", "{checkpoint}", "x"], "a,b  x"),
        ("n0-card0,n0-card1", ["-n", "{gpus}"], "n0-card0 -n 1"),
        ("n0-card0,n0-card1", ["--nproc_per_node=gpu"], "n0-card0 --nproc_per_node=gpu"),
    ],
)
def test_a_spare_takes_the_cards_place_or_the_job_goes_on_with_fewer(out, cards, words, shown):
    result = restarting(out, *SHOW, *words, env={"CUDA_VISIBLE_DEVICES": cards})

    assert result.stdout == shown + "\n"


@pytest.mark.parametrize(
    ("words", "env", "status", "told"),
    [
        ([], {}, 69, "must leave out n0-card1 of node n0, but this node has no spare GPU"),
        (["train.py", "--nnodes=1:2"], {}, 69, "no spare GPU"),
        (["--nnodes", "1:2"], {}, 75, "torchrun goes on with its other nodes"),
        ([], {"KUBERNETES_SERVICE_HOST": "x"}, 75, "Kubernetes is to replace the pod"),
    ],
)
def test_without_a_spare_the_node_leaves_or_the_job_stops(out, words, env, status, told):
    env = env | {"CUDA_VISIBLE_DEVICES": "n0-card0,n0-card1"}

    result = restarting(out, *SHOW, *words, env=env, status=status)

    assert told in result.stderr and result.stdout == ""
    state = json.loads(sdcwatch("status", out, "--json", status=1).stdout)["state"]
    assert state == ("given_up" if status == 69 else "ended")


def test_another_job_in_the_folder_is_refused_the_card_and_then_gets_the_spare(out):
    script = 'case $CUDA_VISIBLE_DEVICES in *card1*) exec "$@";; esac; echo "$CUDA_VISIBLE_DEVICES"'
    job = ["sh", "-c", script, "sh", *FAULTY[:5], "--steps", "100000000"]
    env = {"SDCWATCH_JOB_ID": "other", "CUDA_VISIBLE_DEVICES": "n0-card0,n0-card1,spare"}

    result = restarting(out, *job, env=env)

    assert "rank 1 starts on a device that an earlier attempt has proven faulty" in result.stderr
    assert result.stdout.endswith("n0-card0,spare\n") and "proof at" not in result.stderr


def test_a_job_that_will_not_keep_off_the_card_uses_up_its_restarts(tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "n0-card0,n0-card1,spare"}

    told = restarting(tmp_path, *FAULTY, restarts=2, env=env, status=69).stderr

    assert "restart 1 of 2, after a proof at step" in told and "restart 2 of 2" in told
    assert "--restarts 2 is used up" in told


def test_a_job_that_fails_by_itself_or_is_stopped_is_not_restarted(tmp_path):
    failing = ["sh", "-c", '"$@"; echo ran; exit 3', "sh", BIN / "train_cpu", "--steps", "5"]
    assert restarting(tmp_path / "a", *failing, status=3).stdout.count("ran") == 1

    command = [BIN / "sdcwatch", "run", "--restarts=1", "--out", tmp_path / "b", "--", "sh", "-c"]
    command += ['"$@" >/dev/null; echo ran; exec sleep 1000', "sh", *FAULTY]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | ON_N0) as job:
        assert job.stdout.readline() == b"ran\n"
        job.terminate()
        assert (job.stdout.read(), job.wait()) == (b"", -15)


@pytest.mark.parametrize(
    ("words", "env", "told"),
    [
        ([], {"SDCWATCH_ONFAULT": "stop"}, "did you mean SDCWATCH_ON_FAULT?"),
        ([], {"SDCWATCH_CAPTURES": "digest"}, "SDCWATCH_CAPTURES must be 1, 0 or digests"),
        (["--restarts=1"], {"SDCWATCH_ON_FAULT": "log"}, "must be stop or unset"),
        (["--listen=here"], {}, "--listen takes an IP address"),
    ],
)
def test_a_mistake_is_refused_before_the_job_starts(tmp_path, words, env, told):
    result = sdcwatch("run", *words, "--out", tmp_path, "--", "echo", "ran", env=env, status=2)

    assert told in result.stderr and result.stdout == ""


def test_a_job_starts_from_a_folder_that_is_gone(tmp_path):
    (tmp_path / "gone").mkdir()
    script = 'cd gone && rmdir ../gone && "$0" run -- echo ran'

    result = run("sh", "-c", script, BIN / "sdcwatch", cwd=tmp_path)

    assert result.stdout == "ran\n" and "the current folder is gone" in result.stderr


def test_slurm_gives_a_spare_node_of_the_allocation_or_else_a_new_allocation(tmp_path):
    (tmp_path / "task").write_text(f"""
        [ $SLURM_PROCID = 0 ] || exit 0
        nodes=$(scontrol show hostnames $SLURM_STEP_NODELIST | paste -sd,)
        echo "$nodes" >>$1/placed
        case $nodes in gpu-1,*) fault="--faulty-rank 0 --faulty-step 30 --steps 100000000";; esac
        exec {shlex.quote(str(BIN / "train_cpu"))} --ranks 2 --nodes $nodes $fault
        """)
    with cluster("slurm") as env:
        env["SDCWATCH_VERIFY"] = "1"

        def slurm(*words):
            return run(*words, env=env, cwd=tmp_path).stdout.strip()

        def submit(name, *options):
            words = [
                BIN / "sdcwatch",
                "run",
                "--restarts=1",
                "--out",
                name,
                "--",
                "srun",
                "-N2",
                "sh",
                "task",
                name,
            ]
            (tmp_path / name).mkdir()
            wrap = "--wrap=exec " + shlex.join(map(str, words))
            job = slurm(
                "sbatch", "--parsable", f"--output={name}.log", "--open-mode=append", wrap, *options
            )
            return job, lambda fields: slurm(
                "squeue", "-h", "--states=all", f"--jobs={job}", f"--format={fields}"
            )

        _, show = submit("spare", "--nodes=3")
        eventually(lambda: show("%T") == "COMPLETED")
        job, show = submit("requeued", "--nodes=2", "--exclude=gpu-3")
        eventually(lambda: show("%T %x") == "PENDING gpu-[1,3]" and "Held" not in show("%r"))
        slurm(
            "scontrol", "update", f"JobId={job}", "StartTime=now+2"
        )  # Slurm would wait 2 minutes.
        eventually(lambda: show("%T") == "COMPLETED")

    assert (tmp_path / "spare/placed").read_text() == "gpu-1,gpu-2\ngpu-2,gpu-3\n"
    assert (tmp_path / "requeued/placed").read_text() == "gpu-1,gpu-2\ngpu-2,gpu-4\n"
    told = (tmp_path / "requeued.log").read_text()
    assert (
        "requeueing the job without gpu-1-card0 of node gpu-1" in told and "restart 1 of 1" in told
    )
    assert sdcwatch("status", tmp_path / "requeued").stdout.startswith("verdict: clean")
