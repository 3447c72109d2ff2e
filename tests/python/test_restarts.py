"""From a proof back to training, with no command in between."""

import json
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import restartable
from jobs import EXAMPLES, PROGRAM, ROOT, analyze, run, slow
from object_store import ObjectStore

import sdcwatch

JOB = [sys.executable, Path(__file__).with_name("restartable.py")]
CARDS = {"CUDA_VISIBLE_DEVICES": "a,b,c,d,spare", "SDCWATCH_VERIFY": 1, "SDCWATCH_JOB_ID": "job"}
WITH_SLURM = ROOT.parent / "shared/with-slurm"


def weights_in(output):
    return {int(digest) for digest in re.findall(r"^weights (\d+)", output, re.M)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def sound(launch, tmp_path_factory):
    """The weights of 4 ranks that nobody watches, on sound cards."""
    return set(launch(4, restartable.train, tmp_path_factory.mktemp("sound"), None, env=CARDS))


def healing(folder, env, status=0):
    command = ("run", "--restarts=2", "--out", folder / "evidence", "--", *JOB, folder, 4)
    return run(PROGRAM, *command, env=CARDS | env, status=status)


def test_a_job_that_meets_a_bad_card_ends_as_one_that_never_did(tmp_path, sound):
    result = healing(tmp_path, {"BAD": "c", "PAUSE": 0.05})

    [(step, note)] = re.findall(r"restart \d of 2, after .* \(step (\d+)\), (.*)", result.stderr)
    assert int(step) <= restartable.BAD_STEP and note.startswith(
        "on a spare GPU, without c of node"
    )
    assert sound <= weights_in(result.stdout.rpartition("\n")[0].rpartition("\n")[2])
    after = result.stderr.partition("restart 1 of 2")[2]
    assert "verdict: clean" in after and "proof at step 6" not in after.partition("\n")[2]
    status = json.loads(run(PROGRAM, "status", tmp_path / "evidence", "--json").stdout)
    assert (status["restarts"], status["step"], status["checkpoint"]["step"]) == (1, 100, 100)
    history = run(PROGRAM, "analyze", tmp_path / "evidence", status=1).stdout
    assert "of earlier attempts, not inherited by the latest weights" in history
    assert [device["gpu_uuid"] for device in status["bad_devices"]] == ["c"]


def test_one_flipped_bit_needs_only_the_rollback_even_after_the_last_step(tmp_path, sound):
    result = healing(tmp_path, {"FLIP": 1})

    assert re.search(
        r"restart 1 of 2, after a proof at step 60 .*\(step [46]0\)$", result.stderr, re.M
    )
    assert weights_in(result.stdout.splitlines()[-1]) == sound and "hang" not in result.stderr


def attempt(folder, resume, on_fault):
    try:
        return (
            restartable.train(folder, resume, out=folder / "evidence", on_fault=on_fault)
            and "ended"
        )
    except sdcwatch.Stopped:
        return "stopped"


def test_whoever_restarts_it_a_job_keeps_off_the_card_and_the_tainted_weights(launch, tmp_path):
    launch(3, attempt, tmp_path, None, "log", env=CARDS | {"BAD": "c"})
    elsewhere = CARDS | {"CUDA_VISIBLE_DEVICES": "a,b,spare"}
    cleared = run(PROGRAM, "checkpoint", tmp_path / "evidence").stdout.strip()
    tainted, saved = tmp_path / "step80.pt", (tmp_path / "step100.pt").read_bytes()
    card, weights = "rank 2 starts on a device that an earlier", "from weights that may be tainted"

    def outcome(resume, on_fault, env):
        ends = launch(3, attempt, tmp_path, resume, on_fault, env=env)
        return set(ends), card in launch.output, weights in launch.output

    assert outcome(cleared, "stop", CARDS) == ({"stopped"}, True, False)
    assert outcome(tainted, "stop", elsewhere) == ({"stopped"}, False, True)
    assert "before its first update" in launch.output
    assert (tmp_path / "step100.pt").read_bytes() == saved
    assert outcome(tainted, "log", CARDS) == ({"ended"}, True, True)
    assert outcome(cleared, "stop", elsewhere) == ({"ended"}, False, False)


@slow
def test_a_script_that_ignores_the_checkpoint_is_not_restarted_for_ever(launch, tmp_path):
    launch(4, attempt, tmp_path, None, "log", env=CARDS | {"BAD": "c"})

    told = healing(tmp_path, {"ALWAYS_FROM": tmp_path / "step80.pt"}, status=69).stderr

    assert "the script does not resume from SDCWATCH_RESUME_FROM" in told


def two_nodes(folder, outs, envs, *options):
    """Two ranks on each, under an `sdcwatch run` of their own."""
    port, nodes = free_port(), []
    for number, cards in enumerate(["a,b", "c,d,spare"]):
        env = (
            CARDS | {"CUDA_VISIBLE_DEVICES": cards, "SDCWATCH_NODE_ID": f"n{number}"} | envs[number]
        )
        words = [
            PROGRAM,
            "run",
            *options,
            "--out",
            outs[number],
            "--",
            *JOB,
            folder,
            2,
            2 * number,
            4,
            port,
        ]
        with open(folder / f"n{number}.log", "w") as log:
            variables = os.environ | {name: str(value) for name, value in env.items()}
            nodes.append(
                subprocess.Popen(list(map(str, words)), env=variables, stdout=log, stderr=log)
            )
    return nodes


def test_nodes_that_share_no_disk_are_told_so_and_still_stop(tmp_path):
    env = {"BAD": "d", "STEPS": 10_000, "SDCWATCH_ON_FAULT": "stop"}

    nodes = two_nodes(tmp_path, [tmp_path / "disk0", tmp_path / "disk1"], [env, env])

    assert [node.wait() for node in nodes] == [1, 1]
    told = (tmp_path / "n1.log").read_text()
    assert told.count("node n1 does not see rank 0's evidence") == 1
    assert "rank 3 has confirmed a mismatch" in told and "the job stops" in told


@slow
@pytest.mark.parametrize("has_outage", [False, True])
def test_two_nodes_heal_through_an_object_store(tmp_path, tmp_path_factory, sound, has_outage):
    url = "s3://runs/job"
    with ObjectStore(tmp_path_factory.mktemp("store")) as store:
        envs = [store.node(tmp_path, name) | {"BAD": "d", "PAUSE": 0.1} for name in ("n0", "n1")]
        nodes = two_nodes(tmp_path, [url, url], envs, "--restarts=1")
        if has_outage:
            while not (tmp_path / "step20.pt").exists():
                time.sleep(0.02)
            store.kill()
            while not (tmp_path / "step80.pt").exists():  # Training goes on.
                time.sleep(0.02)
            store.start()
        statuses = [node.wait() for node in nodes]
        told = [(tmp_path / f"n{number}.log").read_text() for number in range(2)]
        assert statuses == [0, 0], told

        reader = store.node(tmp_path, "reader")
        verdict = json.loads(run(PROGRAM, "analyze", url, "--json", env=reader, status=1).stdout)
        kept = [name for name in store.sizes("job/files/captures/") if "/rank00003-" in name]
        replay = (
            "replay",
            f"s3://runs/{kept[0].replace('/files/', '/')}",
            "--reference=n0/a",
            "--json",
        )
        elsewhere = (
            f"--launcher=env SDCWATCH_NODE_ID={{node}} SDCWATCH_SPOOL={tmp_path}/replay-{{node}}"
        )
        replayed = json.loads(run(PROGRAM, *replay, "--runs=2", elsewhere, env=reader).stdout)
        assert not store.sizes("job/files/.replay")

    assert [weights_in(each.partition("restart 1 of 1")[2]) for each in told] == [sound, sound]
    assert "on a spare GPU, without d of node n1" in told[1]
    assert ("cannot upload its evidence" in told[1]) == has_outage
    assert (verdict["attempts"], verdict["last_clean_step"]) == (2, 99)
    assert "missing_rank" not in {gap["kind"] for gap in verdict["gaps"]}
    assert replayed["verdict"] == "not_reproduced" and replayed["results"][0]["capture"].startswith(
        url
    )


DEMO = [EXAMPLES / "demo.py", "--steps=300", "--faulty-step=200", "--faulty-card=c"]


def final_weights(output):
    return re.findall(r"rank 0: .* weights (\w+)", output)[-1]


@slow
def test_an_elastic_job_takes_the_node_that_has_been_waiting(tmp_path):
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2:2", "--rdzv-backend=c10d"]
    torchrun += [
        f"--rdzv-endpoint=127.0.0.1:{free_port()}",
        "--rdzv-id=job",
        "--local-addr=127.0.0.1",
    ]
    nodes = {}
    for card in ("a", "c", "spare"):
        env = {
            "CUDA_VISIBLE_DEVICES": card,
            "SDCWATCH_NODE_ID": f"n-{card}",
            "SDCWATCH_VERIFY": "1",
        }
        words = [PROGRAM, "run", "--restarts=1", "--out=evidence", "--", *torchrun]
        words += [f"--rdzv-conf=is_host={int(card == 'a')}", *DEMO, "--checkpoints=saved"]
        with open(tmp_path / f"{card}.log", "w") as log:
            nodes[card] = subprocess.Popen(
                words, env=os.environ | env, cwd=tmp_path, stdout=log, stderr=log
            )
        while card == "c" and not (tmp_path / "evidence/status").exists():
            time.sleep(0.1)

    statuses = {card: node.wait() for card, node in nodes.items()}

    told = {card: (tmp_path / f"{card}.log").read_text() for card in nodes}
    assert statuses == {"a": 0, "c": 75, "spare": 0}, told
    assert "stands by" in told["spare"] and "weights" in told["spare"]
    assert run(PROGRAM, "status", tmp_path / "evidence").stdout.startswith("verdict: clean")


@slow
@pytest.mark.skipif(not WITH_SLURM.exists(), reason="nothing here starts a Slurm cluster")
@pytest.mark.parametrize("outside", [True, False])
def test_slurm_requeues_the_job_and_it_ends_with_sound_weights(tmp_path, sound, outside):
    watch = f"{PROGRAM} run --restarts 1 --out evidence --"
    task = "export CUDA_VISIBLE_DEVICES=$SLURMD_NODENAME-0,$SLURMD_NODENAME-1\n"
    task += "exec {} {} . 2 $((2 * SLURM_PROCID)) 4 {}"
    (tmp_path / "task").write_text(
        task.format("" if outside else watch, " ".join(map(str, JOB)), free_port())
    )
    (tmp_path / "submit").write_text(f"""
        command='{watch if outside else ""} srun sh task'
        job=$(sbatch --parsable -N2 --output=log --open-mode=append --wrap="$command")
        until squeue -h -j $job -t all -o '%T %x %r' | grep -q 'PENDING gpu-2 Begin'
        do sleep 0.2; done
        scontrol update JobId=$job StartTime=now+2
        until squeue -h -j $job -t all -o %T | grep -E 'COMPLETED|FAILED'; do sleep 0.2; done
        squeue -h -j $job -t all -o %N
        """)
    env = {"BAD": "gpu-2-0", "PAUSE": 0.05, "SDCWATCH_VERIFY": 1}

    ended = run(WITH_SLURM, "sh", "submit", env=env, cwd=tmp_path).stdout

    told = (tmp_path / "log").read_text()
    state, nodes = ended.split()
    assert state == "COMPLETED" and nodes in ("gpu-[1,3]", "gpu-[1,4]", "gpu-[3-4]"), told
    assert weights_in(told.partition("requeueing the job")[2]) == sound


RAY_JOB = """
import os, sys, tempfile, ray, ray.train.torch, torch

def train():
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    model = ray.train.torch.prepare_model(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(40):
        if (step, ray.train.get_context().get_world_rank()) == (30, 1):
            import sdcwatch
            sdcwatch.faults.corrupt(model.module[0].weight.data)
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 20 == 19:
            with tempfile.TemporaryDirectory() as folder:
                saved = ray.train.Checkpoint.from_directory(folder)
                if is_first := ray.train.get_context().get_world_rank() == 0:
                    torch.save(model.module.state_dict(), folder + "/model.pt")
                ray.train.report({}, saved if is_first else None)

ray.init(address=sys.argv[1])
ray.train.torch.TorchTrainer(
    train,
    scaling_config=ray.train.ScalingConfig(num_workers=3),
    run_config=ray.train.RunConfig(storage_path=os.path.abspath("runs")),
).fit()
"""


@slow
def test_ray_trains_workers_are_watched_on_a_cluster_that_knows_nothing_of_it(out, tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "job.py").write_text(RAY_JOB)
    port = free_port()
    env = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex(16)}
    head = [Path(sys.executable).with_name("ray"), "start", "--head", "--block", "--num-cpus=4"]
    head += [f"--port={port}", "--node-ip-address=127.0.0.1", "--include-dashboard=false"]
    with subprocess.Popen(head, env=os.environ | env, stdout=subprocess.PIPE, text=True) as cluster:
        try:
            while "--block" not in cluster.stdout.readline():
                assert cluster.poll() is None
            job = [sys.executable, "job.py", f"127.0.0.1:{port}"]
            told = run(PROGRAM, "run", "--out", out, "--", *job, env=env, cwd=tmp_path).stderr
        finally:
            cluster.terminate()

    verdict = analyze(out)
    assert "proof at step 30: rank 1" in told and (verdict["steps"], verdict["gaps"]) == (40, [])
    assert Path(run(PROGRAM, "checkpoint", out).stdout.strip(), "model.pt").exists()
