"""The passive checks, against a stand-in for NVML, a DCGM exporter and a BMC."""

import base64
import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time

import pytest
from conftest import BIN, ROOT, run, sdcwatch
from nodes import SAMPLES, Node, found, skips
from servers import eventually

XID_79 = "4,90,5000,-;NVRM: Xid (PCI:0000:1c:00): 79, GPU has fallen off the bus.\n"


@pytest.fixture
def node(tmp_path, nvml):
    return Node(tmp_path, nvml)


@contextlib.contextmanager
def serving(pages, login=None):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            given = base64.b64decode(self.headers.get("Authorization", " ").split(" ")[1]).decode()
            if isinstance(pages.get(self.path), tuple):
                self.send_response(308)
                self.send_header("Location", *pages[self.path])
                return self.end_headers()
            self.send_response(
                401 if given != (login or "") else 200 if self.path in pages else 404
            )
            self.end_headers()
            self.wfile.write(pages.get(self.path, "").encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_healthy_node_passes_and_says_what_it_could_not_check(node):
    report = node.watch()

    assert (report["verdict"], report["gpus"]) == ("passed", ["GPU-0", "GPU-1", "GPU-2"])
    assert set(skips(report)) == {"infiniband", "bmc"}


@pytest.mark.parametrize(
    ("change", "status", "check"),
    [
        ({"ecc": 0}, "degraded", "ecc_mode"),
        ({"uncorrected": 1}, "degraded", "ecc"),
        ({"corrected": 2000}, "degraded", "ecc_trend"),
        ({"sram": 1}, "failed", "sram"),
        ({"remap_pending": 1}, "degraded", "row_remap"),
        ({"remap_failed": 1}, "failed", "row_remap"),
        ({"remap_failed": None, "retired": 32, "retiring": 0}, "failed", "row_remap"),
        ({"banks_low": 1}, "noticed", "spare_rows"),
        ({"banks_full": 1}, "degraded", "spare_rows"),
        ({"recovery": 1}, "degraded", "recovery"),
        ({"reasons": 0x48}, "noticed", "throttling"),
        ({"celsius": 88}, "noticed", "temperature"),
        ({"power": 300000}, "noticed", "power"),
        ({"width": 8}, "degraded", "pcie"),
        ({"generation": 3}, "degraded", "pcie"),
        ({"replays": 5000}, "degraded", "pcie_replays"),
        ({"links": 17}, "degraded", "nvlink"),
        ({"hopper_crc": 30000}, "degraded", "nvlink_errors"),
        ({"hopper_recoveries": 1}, "degraded", "nvlink_recoveries"),
        ({"hopper_recoveries": None, "blackwell_recoveries": 1}, "degraded", "nvlink_recoveries"),
        ({"hopper_recoveries": None, "ampere_recoveries": 1}, "degraded", "nvlink_recoveries"),
        ({"fabric_health": 0x1A9}, "degraded", "nvswitch"),
        ({"fabric_status": 999}, "failed", "nvswitch"),
        ({"!all": 15}, "failed", "gpu_lost"),
        ({"!celsius": 16}, "failed", "gpu_lost"),
    ],
)
def test_each_fault_is_found_on_its_gpu(node, change, status, check):
    node.watch()
    node.set(1, change)

    assert found(node.watch()) == [(status, check, "GPU-1")]


def test_a_reset_counter_and_an_idle_link_are_no_faults(node):
    node.set(1, {"corrected": 900000})
    node.watch()
    node.set(1, {"corrected": 2, "generation": 1, "busy": 0})

    report = node.watch()

    assert report["findings"] == []
    assert "idle" in skips(report)["pcie"]


def test_what_cannot_be_read_is_skipped_and_never_passes(node):
    node.set(2, {"uncorrected": None, "!sram": 4})
    report = node.watch()
    assert report["verdict"] == "incomplete"
    assert skips(report)["ecc"] == "the GPU does not support it"
    assert skips(report)["sram"] == "NVML needs root for it"
    assert node.watch("--ignore", "ecc")["verdict"] == "passed"

    (node.folder / "nvml").write_text("")
    assert skips(node.watch())["nvml"] == "NVIDIA's driver is not loaded"
    node.env["SDCWATCH_NVML"] = str(node.folder / "absent.so")
    node.log.unlink()
    report = node.watch()
    assert {check["status"] for check in report["checks"]} == {"skipped"}
    assert report["verdict"] == "incomplete"


def test_blackwell_has_its_own_limit_and_mig_or_a_stray_reading_is_no_fault(node):
    node.set(0, {"mig": 1, "remap_failed": None, "uncorrected": None, "celsius": 4000})
    node.set(1, {"hopper_crc": None, "blackwell_errors": 0})
    report = node.watch()
    assert (report["verdict"], report["findings"]) == ("passed", [])
    assert "MIG" in skips(report)["row_remap"] and "4000" in skips(report)["temperature"]

    node.set(1, {"blackwell_errors": 1})
    assert found(node.watch()) == [("degraded", "nvlink_errors", "GPU-1")]
    assert "'ec'" in sdcwatch("health", "watch", "--once", "--ignore=xid,ec", status=2).stderr


def edit_state(node, edit):
    state = json.loads((node.folder / "state").read_text())
    edit(state)
    (node.folder / "state").write_text(json.dumps(state))


def test_the_fleet_hears_of_a_withdrawal_and_of_a_watch_that_stays_blind(node, fleet, webhook):
    out = ("--out", fleet.folder / "jobs/nodes")
    node.set(1, {"recovery": 1})
    node.log.write_text(
        "NVRM: Xid (PCI:0000:1c:00): 154, GPU recovery action changed from 0x0 (None) to 0x1 (R)\n"
    )
    assert len(node.watch(*out)["findings"]) == 2
    fleet("ingest")
    assert fleet.states() == {"gpu-7": "derated"}
    node.set(1, {"recovery": 0})
    node.watch(*out)
    fleet("ingest")
    assert fleet.states() == {}
    assert [each["is_withdrawn"] for each in fleet("explain", "gpu-7")["evidence"]] == [True] * 2

    (node.folder / "nvml").write_text("")
    node.watch(*out)
    edit_state(node, lambda state: [each.update(began=1) for each in state["spells"].values()])
    node.watch(*out)
    fleet("ingest")
    fleet("apply", "--act")
    assert webhook.taken[-1]["reason"] == "its health watch cannot check nvml"


def test_a_state_of_the_last_release_opens_and_a_boot_has_a_grace(node):
    node.watch()
    added = ("adapters", "parts", "advice", "boot_id", "booted_at")
    edit_state(node, lambda state: [state.pop(key) for key in added])
    node.set(1, {"links": 3})
    assert found(node.watch()) == [("degraded", "nvlink", "GPU-1")]

    edit_state(node, lambda state: state.update(booted_at=time.time_ns() // 10**6))
    assert "booted" in skips(node.watch())["nvlink"]


def test_a_bootstrap_spares_a_node_in_use_and_misses_the_card_that_it_should_test(node):
    probe = node.folder / "probe"
    probe.write_text("""#!/bin/sh\ntouch "$0.ran"; echo '{"test":"device","gpu":"GPU-0"}'\n""")
    probe.chmod(0o755)
    node.set(2, {"pid": 1})
    assert list(skips(node.health("bootstrap", "--probe", probe))) == ["idle"]
    assert not (node.folder / "probe.ran").exists()

    words = ("bootstrap", "--ignore=idle", "--probe", probe)
    assert found(node.health(*words, "--require=GPU-9")) == [("failed", "gpu_count", None)]
    assert "not tested" in skips(node.health(*words, "--require=GPU-1"))["gpu_count"]
    assert found(node.health(*words, "--require=")) == []


def test_a_gpu_that_is_gone_is_missed(node):
    node.watch()
    node.gpus.pop()
    node.set(0)

    assert found(node.watch(), "check", "detail") == [("gpu_count", "2 of 3 GPUs are there")]


def test_an_xid_is_raised_once_and_a_programs_own_not_at_all(node):
    shutil.copy(SAMPLES / "kmsg.txt", node.log)

    assert found(node.watch()) == [("noticed", "xid", "GPU-1"), ("degraded", "xid", "GPU-1")]
    assert node.watch()["findings"] == []


def test_a_ports_downtime_is_held_against_the_timeout_of_the_job_on_the_gpus(node):
    port = node.folder / "ib/mlx5_0/ports/1"
    (port / "counters").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    (port / "counters/link_downed").write_text("3\n")
    node.watch()
    (port / "counters/link_downed").write_text("5\n")
    assert node.watch()["findings"] == []

    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"NCCL_IB_TIMEOUT": "14"}) as job:
        node.set(0, {"pid": job.pid})
        assert found(node.watch(), "status", "check", "site") == [
            ("degraded", "ib_downtime", "mlx5_0:1")
        ]


def test_dcgm_stands_in_for_nvml_and_the_kernel_log(node):
    node.env["SDCWATCH_NVML"] = str(node.folder / "absent.so")
    node.log.unlink()
    pages = {"/metrics": (SAMPLES / "dcgm.txt").read_text()}
    with serving(pages) as url:
        assert found(node.watch("--dcgm", url + "/metrics")) == [("degraded", "ecc", "GPU-1")]
        pages["/metrics"] = pages["/metrics"].replace('"No Error"} 0', '"x"} 79')
        pages["/metrics"] += 'DCGM_FI_DEV_XID_ERROR{UUID="GPU-0"} 64\n'  # Its first.
        xids = {("failed", "xid", "GPU-0"), ("failed", "xid", "GPU-1")}
        assert xids <= set(found(node.watch("--dcgm", url + "/metrics")))
        assert not xids & set(found(node.watch("--dcgm", url + "/metrics")))
        assert "refused" in skips(node.watch("--dcgm", url + "/other"))["dcgm"]


def test_redfish_is_read_with_a_login_that_no_report_shows(node):
    service = json.loads((SAMPLES / "redfish.json").read_text())
    login = 'root:pa"ss\\word'
    with serving({path: json.dumps(body) for path, body in service.items()}, login) as url:
        assert skips(node.watch("--redfish", url))["redfish"] == "the server has refused the login"
        node.env["SDCWATCH_REDFISH_LOGIN"] = login
        report = node.watch("--redfish", url)

    assert {check for (check,) in found(report, "check")} == {"power_supply", "fan", "dimm", "disk"}
    assert "word" not in json.dumps(report)


def test_redfish_is_followed_through_pages_and_redirects_but_not_to_another_server(node):
    root, dimm = "/redfish/v1", {"@odata.type": "#Memory.v1", "Status": {"Health": "Critical"}}
    pages = {
        root: (root + "/",),
        root + "/": json.dumps({"Members": [], "Members@odata.nextLink": root + "?$skip=9"}),
        root + "?$skip=9": json.dumps({"Members": [{"@odata.id": root + "/dimm"}]}),
        root + "/dimm": json.dumps(dimm),
    }
    with serving(pages) as url, serving(dict(pages)) as other:
        assert found(node.watch("--redfish", url), "check") == [("dimm",)]
        pages[root] = (other + root + "/",)
        assert "status 308" in skips(node.watch("--redfish", url))["redfish"]


def test_a_refused_resource_is_skipped_alone_and_a_dead_server_whole(node: Node) -> None:
    service = json.loads((SAMPLES / "redfish.json").read_text())
    del service["/redfish/v1/drive1"]
    with serving({path: json.dumps(body) for path, body in service.items()}) as url:
        report = node.watch("--redfish", url)

    assert skips(report)["redfish"] == "cannot read /redfish/v1/drive1: the server gave status 404"
    assert {check for (check,) in found(report, "check")} == {"power_supply", "fan", "dimm"}
    with socket.socket() as closed:  # Bound and not listening, so it refuses connections.
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        causes = skips(node.watch("--redfish", url, "--dcgm", url))
    assert "cannot connect" in causes["redfish"] and "cannot connect" in causes["dcgm"]


def test_the_bmcs_old_events_are_passed_over_and_a_new_one_is_raised_once(node):
    (node.folder / "sdr").write_text("FAN1 | 41h | ok | 29.1 | 9000 RPM\n")
    shutil.copy(SAMPLES / "sel.txt", node.folder / "sel")
    ipmi = ("--ipmi", f"""sh -c 'cat "$0/$1"' {node.folder}""")
    assert node.watch(*ipmi)["findings"] == []
    with (node.folder / "sel").open("a") as log:
        log.write("1e | 03/09/25 | 10:00:00 | Power Supply PS2 | Failure detected | Asserted\n")

    assert found(node.watch(*ipmi)) == [("degraded", "power_supply", None)]
    assert node.watch(*ipmi)["findings"] == []
    assert "ipmi" in skips(node.watch("--ipmi", "false"))


def test_a_running_watch_takes_a_node_out_through_the_service(node, fleet):
    fleet.use_hook()
    fleet.set({"service.patience_seconds": 0.1})
    metrics = node.folder / "health.prom"
    words = [*node.watch_words(), "--interval=0.05", "--out", fleet.folder / "jobs/nodes"]
    fleet.env = node.env
    watch = fleet.start(
        [BIN / "sdcwatch", "health", *words, "--textfile", metrics, "--json"],
        stdout=subprocess.PIPE,
    )
    fleet.serve()
    eventually(metrics.exists)

    node.set(0, {"remap_pending": 1})
    eventually(lambda: fleet.told() == ["gpu-7 derated"])
    node.log.write_text(XID_79)
    eventually(lambda: fleet.told() == ["gpu-7 derated", "gpu-7 quarantined"])

    watch.terminate()
    lines = watch.communicate()[0].splitlines()
    assert [json.loads(line)["finding"]["check"] for line in lines] == ["row_remap", "xid"]
    assert watch.returncode == 0
    evidence = fleet("explain", "gpu-7")["evidence"]
    assert {(each["kind"], each["gpu"]) for each in evidence} == {
        ("health", "GPU-0"),
        ("health", "GPU-1"),
    }
    assert 'sdcwatch_health_status{check="row_remap",gpu="GPU-0"} 3\n' in metrics.read_text()
    if shutil.which("promtool"):
        run("promtool", "check", "metrics", input=metrics.read_text())


def test_a_report_of_format_1_is_taken_in_and_a_bad_one_is_refused_by_name(fleet):
    folder = fleet.folder / "jobs/nodes"
    folder.mkdir(parents=True)
    sample = (ROOT / "tests/data/health-v1.sdch").read_text()
    (folder / "good.sdch").write_text(sample)
    (folder / "cut.sdch").write_text(sample[:200])
    (folder / "deep.sdch").write_text('{"a":' * 100000)
    (folder / "new.sdch").write_text(sample.replace('"format":1', '"format":2'))

    errors = fleet.text("ingest", status=2).stderr

    assert all(text in errors for text in ("cut.sdch is no", "nested over 32", "health format 2"))
    assert len(fleet("explain", "gpu-7")["evidence"]) == len(json.loads(sample)["findings"])


def test_a_damaged_state_is_refused_and_kept(node):
    (node.folder / "state").write_text("{}")

    assert "remove it" in sdcwatch("health", *node.watch_words(), "--once", status=2).stderr
    assert (node.folder / "state").read_text() == "{}"


@pytest.mark.parametrize(
    ("settings", "risk"),
    [
        ({}, None),
        ({"NCCL_IB_TIMEOUT": "22"}, None),
        (
            {"NCCL_IB_TIMEOUT": "18"},
            "after 7.5 s, and the watchdog after 600 s; "
            "a short flap would end the job, so set it to 20",
        ),
        ({"NCCL_IB_TIMEOUT": "0"}, "for ever"),
        ({"NCCL_CONF_FILE": "nccl.conf"}, "is 14 (from nccl.conf)"),
        ({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}, "never ends the job"),
    ],
)
def test_the_doctor_names_risky_settings(node, settings, risk):
    (node.folder / "nccl.conf").write_text("# NCCL_IB_TIMEOUT=22\r\nNCCL_IB_TIMEOUT = 14\r\n")
    words = ("doctor", "--json", "--python", os.devnull)

    result = sdcwatch(*words, env=node.env | settings, cwd=node.folder, status=1 if risk else 0)

    report = json.loads(result.stdout)
    assert [risk in finding["detail"] for finding in report["findings"]] == ([True] if risk else [])
    assert "torch" in skips(report)
    assert "nvml" not in skips(report)
