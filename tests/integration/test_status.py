"""`sdcwatch status`, and a job's metrics."""

import json
import re
import shutil
import subprocess
import urllib.request

import pytest
from conftest import BIN, ROOT, run, sdcwatch
from servers import eventually, free_port

FOR_EVER = [BIN / "train_cpu", "--steps", "100000000", "--ranks", "2"]


def status_of(folder):
    result = sdcwatch("status", folder, "--json", status=None)
    return json.loads(result.stdout or "{}") | {"exit": result.returncode}


@pytest.mark.parametrize("has_judge", [True, False])
def test_a_running_job_is_sound_so_far_and_then_has_ended(tmp_path, has_judge):
    command = [BIN / "sdcwatch", "run", "--out", tmp_path, "--"] * has_judge + FOR_EVER
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, "--out", tmp_path], **quiet) as job:
        try:
            eventually(lambda: status_of(tmp_path).get("step", 0) > 100)
            running, text = status_of(tmp_path), sdcwatch("status", tmp_path).stdout
            watch = [BIN / "sdcwatch", "status", tmp_path, "--watch", "--json"]
            watching = subprocess.Popen(watch, stdout=subprocess.PIPE, text=True)
            first = watching.stdout.readline()
        finally:
            sdcwatch("control", tmp_path, "--stop")
        job.wait()

    fields = ("exit", "state", "verdict", "ranks", "gaps", "checkpoint")
    assert [running[name] for name in fields] == [0, "running", "clean", 2, [], None]
    assert running["coverage"]["replica"]["checked"] == 1 and running["overhead"] > 0
    assert text.startswith("verdict: clean so far\njob demo: running, 2 ranks, ")
    states = [
        json.loads(line)["state"] for line in [first, *watching.communicate()[0].splitlines()]
    ]
    assert (states[0], states[-1], watching.returncode) == ("running", "ended", 0)
    whole = json.loads(sdcwatch("analyze", tmp_path, "--json").stdout)
    assert status_of(tmp_path)["step"] == whole["steps"]


def test_a_proof_and_an_empty_folder_have_their_own_statuses(tmp_path):
    assert "does not exist" in sdcwatch("status", tmp_path / "none", status=2).stderr

    text = sdcwatch("status", ROOT / "tests/data/v1/training", status=1).stdout

    assert text.startswith("verdict: corrupt\n") and "\nproof at step " in text


@pytest.mark.parametrize("text", ["", "[" * 500_000, '{"format": 1, "state": "running"}', "\udcff"])
def test_a_damaged_status_is_passed_over(tmp_path, text):
    sdcwatch("run", "--out", tmp_path, "--", BIN / "train_cpu", "--steps", "20")
    [file] = (tmp_path / "status").iterdir()
    file.write_text(text, errors="surrogateescape")

    assert status_of(tmp_path)["step"] == 20


@pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")
def test_prometheus_takes_a_jobs_metrics_and_the_dashboard_asks_for_no_others(tmp_path):
    address, name = f"127.0.0.1:{free_port()}", 'a "job"\\'
    command = ["env", f"SDCWATCH_JOB_ID={name}", BIN / "sdcwatch", "run", "--listen", address]

    def page():
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            text = opener.open(f"http://{address}/metrics").read().decode()
            return "sdcwatch_job_overhead_ratio{" in text and text
        except OSError:
            return None

    with subprocess.Popen(
        [*command, "--out", tmp_path, "--", *FOR_EVER], stdout=subprocess.DEVNULL
    ):
        try:
            text = eventually(page)
        finally:
            sdcwatch("control", tmp_path, "--stop")

    run("promtool", "check", "metrics", input=text)
    assert 'sdcwatch_job_running{job_id="a \\"job\\"\\\\"} 1\n' in text
    asked = (ROOT / "deploy/grafana.json").read_text() + (ROOT / "deploy/alerts.yaml").read_text()
    assert (
        set()
        < set(re.findall(r"sdcwatch_job_\w+", asked))
        <= set(re.findall(r"# TYPE (\S+)", text))
    )
