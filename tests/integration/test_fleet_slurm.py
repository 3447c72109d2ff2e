"""Against a real slurmctld, whose jobs really run."""

import shlex
import shutil
from pathlib import Path

import pytest
from conftest import BIN, ROOT, run
from fleets import NODES, STRANGER, needs_root, training
from servers import cluster, eventually


class Slurm:
    def __init__(self, fleet):
        self.fleet = fleet

    def __call__(self, *words):
        return run(*words, env=self.fleet.env, cwd=self.fleet.folder).stdout.strip()

    def submit(self, nodes, command, *more):
        return self("sbatch", "--parsable", f"--nodes={nodes}", f"--wrap={command}", *more)

    def job(self, number, fields):
        return self("squeue", "-h", "--states=all", f"--jobs={number}", f"--format={fields}")

    def nodes(self):
        """The weight and the reason of each that has one."""
        lines = self("sinfo", "-h", "-N", "-O", "NodeList:20,Weight:20,Reason:99").splitlines()
        rows = (line.strip().split(None, 2) for line in lines)
        return {name: (w != "1", why) for name, w, why in rows if (w, why) != ("1", "none")}

    def state(self, node):
        return self("scontrol", "show", "node", node).split("   State=")[1].split()[0]

    def update(self, node, *changes):
        self("scontrol", "update", f"NodeName={node}", *changes)


@pytest.fixture
def slurm(fleet, postgres):
    with cluster("slurm") as fleet.env:
        fleet.set({"dispatch.scheduler": "slurm", "dispatch.avoid_watched": True})
        yield Slurm(fleet)


def drained(node, state="quarantined"):
    return {node: (False, f"sdcwatch: {state}; see sdcwatch fleet explain {node}")}


def test_a_bad_node_leaves_the_next_job_lands_elsewhere_and_a_release_returns_it(fleet, slurm):
    fleet.serve()
    slurm.submit(4, shlex.join(training(fleet.folder / "jobs/a", NODES, "gpu-1")))

    eventually(lambda: slurm.nodes() == drained("gpu-1"))
    second, whole = slurm.submit(3, "true"), slurm.submit(4, "true")
    assert eventually(lambda: slurm.job(second, "%N")) == "gpu-[2-4]"
    assert slurm.job(whole, "%T") == "PENDING"

    fleet("release", "gpu-1", "--override", "reseated")
    assert eventually(lambda: slurm.job(whole, "%N")) == "gpu-[1-4]"
    eventually(lambda: slurm.nodes() == {"gpu-1": (True, "none")})
    slurm("scontrol", "reconfigure")  # It resets weights.
    eventually(lambda: slurm.nodes() == {"gpu-1": (True, "none")})


@pytest.mark.parametrize("has_opted_in", [False, True])
def test_one_long_job_is_requeued_only_if_it_has_opted_in(fleet, slurm, has_opted_in):
    command = shlex.join(training(fleet.folder / "jobs/a", NODES, "gpu-3", steps=10**7))
    comment = "--comment=sdcwatch:requeue" if has_opted_in else "--comment=x\n1 'y'"
    job = slurm.submit(4, "exec " + command, "--requeue", comment, "--job-name=-a 'b' [1-4]")
    service = fleet.serve()

    eventually(lambda: slurm.nodes() == drained("gpu-3"))
    eventually(lambda: "node_out{" in service.page())
    service.awaits(pending_actions=0)

    done = [note["reason"] for note in fleet.history("gpu-3", "action")]
    assert done.count(f"requeue job {job}") == has_opted_in
    eventually(lambda: slurm.job(job, "%T") == ("PENDING" if has_opted_in else "RUNNING"))


def test_another_s_drain_stays_and_no_name_widens_an_action(fleet, slurm):
    slurm.update("gpu-3", "State=DRAIN", "Reason=a fan")
    fleet.derate("gpu-3")
    fleet("apply", "--act")
    assert slurm.nodes() == {"gpu-3": (False, "a fan")}
    slurm.update("gpu-3", "State=RESUME")
    fleet("apply", "--act")
    assert slurm.nodes() == drained("gpu-3", "derated")
    slurm.update("gpu-3", "State=DRAIN", "Reason=the fan again")
    fleet.set({"policy.probation_hours": 0})
    fleet("release", "gpu-3", "--override", "reseated", "--act")

    names = ["ALL", "all", "gpu-[1-4]", "gpu-1,gpu-2", "gpu-1 State=DOWN", "-h", "gpu-9"]
    for number, name in enumerate(names):
        run(BIN / "odd_names", fleet.folder / f"jobs/odd-{number}", name)
    fleet("ingest")
    for name in names:
        fleet("repair", "--", name)
    actions = fleet("apply", "--act", status=1)["actions"]

    assert sorted(each["node_id"] for each in actions if each["outcome"] == "failed") == sorted(
        names
    )
    assert slurm.nodes() == {"gpu-3": (False, "the fan again")}


@needs_root
def test_a_user_s_evidence_drains_only_the_nodes_that_slurm_gave_them(fleet, slurm):
    theirs = (f"--uid={STRANGER}", "--chdir=/", "--output=/dev/null")
    ran = slurm.submit(2, "true", *theirs, "--nodelist=gpu-[1-2]")
    slurm.submit(1, "true", *theirs, "--nodelist=gpu-3", "--hold")
    others = slurm.submit(1, "true", "--nodelist=gpu-3")
    eventually(lambda: slurm.job(ran, "%N") and slurm.job(others, "%N"))
    fleet.train("forged", bad="gpu-3")
    fleet.give_away("forged/**/*")
    fleet.train("unknown", bad="gpu-1")
    fleet.give_away("unknown/**/*", user=54321)

    assert len(fleet("ingest", status=2)["problems"]) == 2
    assert (fleet.nodes(), fleet.states()) == (["gpu-1", "gpu-2"], {})

    # This cluster has no accounting. These lines are as sacct 22.05 prints them.
    lines = f"{STRANGER}|None assigned\n{STRANGER}|gpu-[3-4]\n"
    fleet.set({"dispatch.sacct": ["sh", "-c", f"printf '{lines}'"]})
    assert len(fleet("ingest", status=2)["problems"]) == 1
    fleet("apply", "--act")
    assert slurm.nodes() == drained("gpu-3")


def test_a_node_is_drained_without_squeue_and_comes_back_from_a_reboot(fleet, slurm):
    fleet.set({"dispatch.squeue": ["false"], "dispatch.avoid_watched": False})
    job = slurm.submit(1, "sleep 600", "--nodelist=gpu-3")
    fleet.train("good")
    fleet("ingest")
    fleet("repair", "gpu-3")
    eventually(lambda: slurm.job(job, "%T") == "RUNNING")

    actions = fleet("apply", "--act", status=1)["actions"]

    assert [each["outcome"] for each in actions] == ["failed", "done"]
    assert slurm.nodes() == (marked := drained("gpu-3", "in_repair"))
    slurm.update("gpu-3", "State=DOWN", f"Reason={marked['gpu-3'][1]}")
    fleet("release", "gpu-3", "--override", "reseated", "--act")
    eventually(lambda: "DOWN" not in slurm.state("gpu-3") and "DRAIN" not in slurm.state("gpu-3"))

    # Slurm's own causes, from before the drain and since, are kept and handed back.
    slurm.update("gpu-1", "State=DOWN", "Reason=Not responding")
    for node in ("gpu-1", "gpu-2"):
        fleet("repair", node, "--act")
    ours = {node: drained(node, "in_repair")[node][1] for node in ("gpu-1", "gpu-2")}
    slurm.update("gpu-2", "State=DOWN", f"Reason={ours['gpu-2']} : reboot timed out")
    assert fleet("apply", "--act")["actions"] == []
    assert "DRAIN" in slurm.state("gpu-1")
    assert slurm.nodes()["gpu-1"][1] == ours["gpu-1"] + "; before: Not responding"
    for node in ours:
        fleet("release", node, "--override", "reseated", "--act")
    assert slurm.nodes() == {
        "gpu-1": (False, "Not responding"),
        "gpu-2": (False, "reboot timed out"),
    }
    assert all("DOWN" in slurm.state(node) and "DRAIN" not in slurm.state(node) for node in ours)


def test_only_the_array_s_task_on_the_node_is_requeued(fleet, slurm):
    opted_in = ("--comment=sdcwatch:requeue", "--output=/dev/null", "--cpus-per-task=9")
    array = slurm.submit(1, "exec sleep 600", "--array=0-1", "--requeue", *opted_in)
    fleet.train("good")
    fleet("ingest")
    eventually(lambda: slurm.job(array, "%T").split() == ["RUNNING"] * 2)
    # The last task has the array's own number.
    assert slurm.job(f"{array}_1", "%A") == array
    node = slurm.job(f"{array}_1", "%N")
    fixed = slurm.submit(1, "exec sleep 600", "--no-requeue", f"-w{node}", *opted_in[:2])
    eventually(lambda: slurm.job(fixed, "%T") == "RUNNING")

    actions = fleet("repair", node, "--act")["actions"]

    assert {(each["outcome"], each["what"]) for each in actions} == {
        ("done", "drain it as in_repair"),
        ("done", f"requeue job {array}_1"),
        ("remark", f"job {fixed} has opted in, but Slurm does not requeue it"),
    }
    assert slurm.job(f"{array}_0", "%T") == slurm.job(fixed, "%T") == "RUNNING"


def test_the_scripts_check_the_idle_nodes_and_leave_draining_to_the_fleet(fleet, slurm):
    probe = fleet.folder / "probe"
    probe.write_text("""#!/bin/sh
        echo '{"test":"device","gpu":"card-'$SLURMD_NODENAME'"}'
        wrong=$([ $SLURMD_NODENAME = gpu-2 ] && echo 1 || echo 0)
        echo '{"test":"sweep","gpu":"card-'$SLURMD_NODENAME'","bytes":8,"us":5,"wrong":'$wrong'}'
        """)
    probe.chmod(0o755)
    slurm.update("gpu-4", "State=DRAIN", "Reason=theirs")
    env = fleet.env | {
        "SDCWATCH": str(BIN / "sdcwatch"),
        "HEALTH_OUT": str(fleet.folder / "jobs/nodes"),
    }
    # The cluster has no wrapper for salloc, which must listen as srun does.
    srun = Path(shutil.which("srun", path=env["PATH"]))
    (fleet.folder / "salloc").write_text(srun.read_text().replace("/bin/srun", "/bin/salloc"))
    (fleet.folder / "salloc").chmod(0o755)
    env["PATH"] += f":{fleet.folder}"
    partition = slurm("sinfo", "-h", "-o", "%R")

    swept = run(ROOT / "deploy/slurm-fabric.sh", partition, "--probe", probe, env=env, status=1)
    for node, held in {"gpu-1": "0,1", "gpu-3": "1"}.items():  # The second shares its node.
        job = {"SLURMD_NODENAME": node, "SLURM_JOB_GPUS": held, "GPUS": "2"}
        run(ROOT / "deploy/slurm-prolog.sh", env=env | job)

    assert "round 1: 3 alone\nround 2: 1 in pairs\n" in swept.stderr
    assert [path.parent.name for path in fleet.folder.glob("jobs/**/bootstrap*")] == ["gpu-1"]
    assert fleet("ingest")["health_reports"] == 2
    assert fleet.states() == {"gpu-2": "quarantined"}


def test_a_job_that_timed_out_is_requeued_without_its_node(fleet, slurm):
    fleet.set({"remedies.timeout": True, "tests.acceptance": ["false"]})
    fleet.train("good")
    hang = shlex.join([str(BIN / "hung_job"), str(fleet.folder / "jobs/a"), *NODES[:3]])
    options = ("--requeue", "--comment=sdcwatch:requeue", "--nodelist=gpu-2")
    job = slurm.submit(3, hang + "; exit 1", *options)
    eventually(lambda: slurm.job(job, "%T") == "FAILED")
    fleet("ingest")

    remedies = fleet("apply", "--act", status=1)["remedies"]

    assert [each["outcome"] for each in remedies] == ["requeued", "vacated", "escalated"]
    assert slurm.nodes() == drained("gpu-2")
    assert slurm.job(job, "%T") == "PENDING"


def test_a_reset_waits_for_the_node_s_job_and_the_node_comes_back(fleet, slurm):
    reset = fleet.folder / "reset"
    fleet.set({"remedies.ecc": True, "remedies.reset": ["touch", str(reset)]})
    fleet.set({"tests.acceptance": ["true"], "dispatch.avoid_watched": False})
    fleet.train("good")
    job = slurm.submit(4, "sleep 600")
    eventually(lambda: slurm.job(job, "%T") == "RUNNING")
    fleet.ail("gpu-3", "ecc")

    fleet("apply", "--act")
    assert slurm.nodes() == drained("gpu-3") and not reset.exists()
    slurm("scancel", job)

    eventually(lambda: fleet("apply", "--act") and slurm.nodes() == {})
    assert reset.exists()
    assert "max_per_hour" in fleet.text("drill", "ecc", "--node=gpu-1", "--act", status=2).stderr
    fleet.set({"guards.max_per_hour_share": 0.5})
    assert fleet("drill", "ecc", "--node", "gpu-1", "--act")["passed"]
    assert slurm.nodes() == {}
