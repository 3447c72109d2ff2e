"""The active checks and the sweep under cudasim, which also makes the faults."""

import functools
import json

import pytest
from conftest import BIN, CUDASIM, needs_cuda, needs_cudasim, run, sdcwatch
from nodes import SAMPLES, Node, found, skips

pytestmark = [needs_cuda, needs_cudasim]

SIMULATOR = (CUDASIM, "--delay-us", "0", "--sms", "2", "--devices")
# The simulator has no tensor cores.
BOOTSTRAP = ("bootstrap", "--mib=1", "--gpus=3", "--timeout=600", "--ignore=tensor_cores")
SWEEP = ("fabric", "--mib=1", "--tolerance=1e6")


@functools.cache
def uuids():
    lines = run(*SIMULATOR, "3", BIN / "sdcwatch-probe", "list").stdout.splitlines()
    return [json.loads(line)["gpu"] for line in lines]


@pytest.fixture
def node(tmp_path, nvml):
    return Node(tmp_path, nvml, uuids())


def simulated(node, *words, fault=None):
    return node.health(*words, before=(*SIMULATOR, "3", *(("--fault", fault) if fault else ())))


@pytest.mark.parametrize(
    ("fault", "check", "site"),
    [
        ("op=fma.f32,sm=1,bit=0,rate=0.001", "arithmetic", "SM 1"),
        ("op=fma.f64,sm=0,bit=0,count=1", "arithmetic", "SM 0"),
        ("op=ld.global,kernel=read_pattern,bit=9,skip=5000,count=1", "memory", "byte"),
        ("op=gemm,bit=0,count=1", "gemm", ""),
        ("op=gemm,bit=0,rate=1", "gemm", ""),
    ],
)
def test_a_fault_fails_the_check_on_its_device(node, fault, check, site):
    report = simulated(node, *BOOTSTRAP, fault=fault + ",device=2")

    assert found(report, "grade", "check", "gpu_uuid") == [("proof", check, uuids()[2])]
    assert (report["findings"][0]["site"] or "").startswith(site)


def test_a_failed_node_leaves_and_a_full_pass_releases_it(node, fleet):
    out = ("--out", fleet.folder / "jobs/nodes")
    node.set(1, {"remap_failed": 1})
    assert found(simulated(node, *BOOTSTRAP, *out)) == [("failed", "row_remap", uuids()[1])]
    fleet("ingest")
    assert fleet.states() == {"gpu-7": "quarantined"}
    assert "has not passed" in fleet.text("release", "gpu-7", status=2).stderr

    node.set(1, {"remap_failed": 0})
    report = simulated(node, *BOOTSTRAP, *out, "--level=full")
    fleet("ingest")
    fleet("release", "gpu-7")

    assert set(skips(report)) == {"captures", "peer_speed", "tensor_cores"}
    passed = {check["check"] for check in report["checks"] if check["status"] == "passed"}
    assert passed >= {
        "gpu_count",
        "ecc",
        "spare_rows",
        "pcie",
        "memory",
        "arithmetic",
        "gemm",
        "peers",
    }
    assert fleet.states() == {"gpu-7": "on_probation"}


def test_without_a_probe_or_a_gpu_nothing_active_passes(node):
    report = node.health("bootstrap", "--probe", node.folder / "absent")
    assert report["verdict"] == "incomplete"
    assert "-DSDCWATCH_CUDA=ON" in skips(report)["memory"]

    assert node.health(*SWEEP, before=(*SIMULATOR, "0"))["verdict"] == "incomplete"


def test_a_gpu_that_hangs_the_probe_is_named(node):
    lines = [{"test": "device", "gpu": gpu} for gpu in uuids()]
    lines += [{"test": "memory", "gpu": gpu, "begun": True} for gpu in uuids()]
    lines += [{"test": "memory", "gpu": gpu, "wrong": 0} for gpu in uuids()[:2]]
    printed = "\n".join(json.dumps(line, separators=(",", ":")) for line in lines)
    probe = node.folder / "probe"
    probe.write_text(f"#!/bin/sh\necho '{printed}'\nexec sleep 1000\n")
    probe.chmod(0o755)

    report = node.health("bootstrap", "--probe", probe, "--timeout=2")

    assert found(report) == [("failed", "memory", uuids()[2])]


def test_a_nodes_own_sweep_names_the_gpu_that_receives_wrong_data(node):
    assert simulated(node, *SWEEP)["verdict"] == "passed"

    report = simulated(node, *SWEEP, fault="op=nccl,rank=1,bit=10,rate=0.001")

    assert found(report, "grade", "check", "site") == [
        ("proof", "node_fabric", f"the path to {uuids()[1]}")
    ]


def test_pairs_isolate_the_node_whose_link_damages_data(node, fleet):
    launcher = node.folder / "launch"
    launcher.write_text(f"""
        node=$1; shift
        [ $node != gpu-5 ] || {{ echo no route to host >&2; exit 255; }}
        [ $node != gpu-3 -o $# = 3 ] || export CUDASIM_FAULT=op=nccl,bit=10,rate=0.001
        exec {" ".join(map(str, SIMULATOR))} 1 "$@"
        """)
    words = ("--nodes=gpu-1,gpu-2,gpu-3,gpu-4,gpu-5", "--launcher", f"sh {launcher} {{node}}")

    report = node.health(*SWEEP, *words, "--out", fleet.folder / "jobs/nodes")

    assert found(report, "status", "check", "node_id") == [("failed", "fabric", "gpu-3")]
    assert "no route to host" in skips(report)["fabric"]
    fleet("ingest")
    assert fleet.states() == {"gpu-3": "quarantined"}


def test_nodes_of_another_model_are_not_slow_and_a_lasting_finding_has_one_file(node):
    probe = node.folder / "probe"
    probe.write_text("""#!/bin/sh
        case $NODE in old*) model=A100 us=900 ;; *) model=H100 us=300 ;; esac
        echo '{"test":"device","gpu":"'$NODE'","model":"'$model'"}'
        wrong=$([ $NODE = bad ] && echo 1 || echo 0)
        echo '{"test":"sweep","gpu":"'$NODE'","bytes":8,"us":'$us',"wrong":'$wrong'}'
        """)
    probe.chmod(0o755)
    words = ("--nodes=bad,new1,new2,old1,old2", "--launcher=env NODE={node}", "--probe", probe)

    for _ in range(2):
        report = node.health("fabric", *words, "--out", node.folder / "out")

    assert found(report, "node_id") == [("bad",)]
    assert len(list(node.folder.glob("out/health/*/*"))) == 1


def test_the_output_of_nccl_tests_is_judged_against_other_runs(node):
    wrong = (SAMPLES / "nccl-tests-2.19.txt").read_text()
    right = wrong.replace("  3  ", "  0  ").replace("1 FAILED", "0 OK")
    (node.folder / "a").write_text(wrong.replace(" ", "\u00a0"))  # As a ticket would keep it.
    (node.folder / "b").write_text(right.replace("gpu-2", "gpu-3"))

    report = node.health("fabric", "--nccl-tests", node.folder / "a", node.folder / "b")

    assert found(report, "grade", "node_id") == [("proof", "gpu-2")]
    refused = sdcwatch("health", "fabric", "--nccl-tests", SAMPLES / "sdr.txt", status=2)
    assert "sdr.txt: it holds no table" in refused.stderr


def test_a_name_that_a_shell_could_read_reaches_no_launcher():
    words = ("health", "fabric", "--nodes", "a;b", "--launcher", "false {node}")

    assert "not a host name" in sdcwatch(*words, status=2).stderr
