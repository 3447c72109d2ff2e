"""Evidence in a real object store. Each host that a test plays has a spool of its own."""

import json
import os
import subprocess

import pytest
from conftest import BIN, ROOT, blamed, sdcwatch
from fleets import NODES, training
from object_store import ObjectStore
from servers import eventually

pytestmark = pytest.mark.xdist_group("object store")
TRAIN = [BIN / "train_cpu", "--steps"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with ObjectStore(tmp_path_factory.mktemp("store")) as server:
        yield server


@pytest.fixture
def url(request):
    return f"s3://runs/{request.node.originalname[5:30]}/a job"


def judged(url, env, *more):
    return json.loads(sdcwatch("analyze", url, "--json", *more, env=env, status=None).stdout)


def start(url, env, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    words = [BIN / "sdcwatch", "run", "--out", url, "--", *command]
    return subprocess.Popen(words, env=os.environ | env, text=True, **pipes)


def test_another_host_reads_what_a_folder_would_hold(store, url, tmp_path):
    job = [*TRAIN, "40", "--fault", "optimizer", "--faulty-rank", "2", "--faulty-step", "20"]
    node, reader = store.node(tmp_path, "node"), store.node(tmp_path, "reader")
    sdcwatch("run", "--out", tmp_path / "plain", "--", *job)

    told = sdcwatch("run", "--out", url + "/", "--", *job, env=node, cwd=tmp_path).stderr

    assert "proof at step 20: rank 2" in told and "gap" not in told and "warning" not in told
    assert not (tmp_path / "s3:").exists()
    theirs, ours = judged(tmp_path / "plain", {}), judged(url, reader)
    assert (blamed(ours), ours["gaps"], ours["steps"]) == (blamed(theirs), [], 40)
    assert ours["last_clean_step"] == theirs["last_clean_step"]
    assert "job demo: ended" in sdcwatch("status", url, env=reader, status=1).stdout
    page = sdcwatch("report", url, "-o", tmp_path / "page.html", "--json", env=reader).stdout
    assert url in page and ".spool" not in page + (tmp_path / "page.html").read_text()
    # The node's disk is free again, and a reader's lost files come back.
    eventually(lambda: not list((tmp_path / "disk-node").glob("*.spool/*/*")))
    next((tmp_path / "disk-reader").rglob("rank00002*")).unlink()
    assert judged(url, reader) == ours
    assert not [name for name in store.sizes(url.removeprefix("s3://runs/")) if ".run-" in name]


def test_an_operator_on_another_host_stops_the_job_and_not_the_next(store, url, tmp_path):
    node, reader = store.node(tmp_path, "node"), store.node(tmp_path, "reader")
    with start(url, node, *TRAIN, "100000000") as job:
        eventually(
            lambda: sdcwatch("control", url, "--stop", env=reader, status=None).returncode == 0
        )
        output, _ = job.communicate()

    steps = [line.split()[-1] for line in output.splitlines() if "stops after" in line]
    assert steps == steps[:1] * 4 != []
    again = sdcwatch("run", "--out", url, "--", *TRAIN, "400", env=store.node(tmp_path, "other"))
    assert "stops after" not in again.stdout and "verdict: clean" in again.stderr


def test_an_outage_holds_up_nothing_and_loses_nothing(store, url, tmp_path):
    script = 'echo started; read line; "$@" >/dev/null; echo trained'
    with start(url, store.node(tmp_path, "node"), "sh", "-c", script, "sh", *TRAIN, "200") as job:
        assert job.stdout.readline() == "started\n"
        store.kill()
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "trained\n"
        unread = sdcwatch("analyze", url, env=store.node(tmp_path, "reader"), status=2).stderr
        store.start()
        told = job.communicate()[1]

    assert job.returncode == 0 and "waiting for the store" in told and "Could not connect" in unread
    verdict = judged(url, store.node(tmp_path, "reader"))
    assert (verdict["verdict"], verdict["steps"]) == ("clean", 200)


def test_the_size_cap_holds_in_the_store_too(store, url, tmp_path):
    node = store.node(tmp_path, "node") | {"SDCWATCH_MAX_LOG_BYTES": "65536"}
    prefix, seen = url.removeprefix("s3://runs/") + "/logs/", set()
    with start(url, node, *TRAIN, "100000000", "--ranks", "2") as job:

        def some_are_deleted():
            seen.update(present := store.sizes(prefix))
            return len(seen - present.keys()) >= 3

        eventually(some_are_deleted)
        sdcwatch("control", url, "--stop", env=node)
        job.communicate()

    verdict = judged(url, store.node(tmp_path, "reader"))
    assert verdict["findings"] == [] and "not_closed" not in {
        gap["kind"] for gap in verdict["gaps"]
    }
    assert (
        sum(path.stat().st_size for path in (tmp_path / "disk-reader").rglob("*.sdcw")) <= 2 * 65536
    )


def test_the_fleet_follows_a_store_and_trusts_it_only_if_told_to(store, url, fleet):
    fleet.use_hook()
    fleet.env = store.node(fleet.folder, "fleet")
    fleet.set({"evidence": [url.replace("a job", "a*")], "trust.command": ["true"]})
    job = training("unused", NODES, "gpu-3")
    sdcwatch("run", "--out", url, "--", *job, env=store.node(fleet.folder, "node"))

    [problem] = fleet("ingest", status=2)["problems"]
    assert problem.startswith(f"{url}: job demo is not trusted") and fleet.states() == {}

    fleet.set({"trust.folders": [url]})
    service = fleet.serve()
    eventually(lambda: fleet.states() == {"gpu-3": "quarantined"})
    eventually(lambda: 'sdcwatch_job_proofs{job_id="demo"} 1' in service.page())
    assert ".spool" not in fleet.text("explain", "gpu-3", "--json").stdout


def test_the_sample_of_format_1_still_reads_whole(store, url, tmp_path):
    sample, reader = ROOT / "tests/data/store-v1", store.node(tmp_path, "reader")
    for path in filter(os.path.isfile, sample.rglob("*")):
        key = f"{url.removeprefix('s3://runs/')}/{path.relative_to(sample)}"
        store.client.put_object(Bucket="runs", Key=key, Body=path.read_bytes())

    verdict = judged(url, reader)
    rows = map(json.loads, sdcwatch("dump", url, env=reader).stdout.splitlines())
    status = json.loads(sdcwatch("status", url, "--json", env=reader, status=1).stdout)

    assert (blamed(verdict), verdict["steps"]) == ([("proof", "gpu", 0, 146)], 400)
    assert [row["count"] for row in rows if row["type"] == "onset"] == [107, 4405, 6517]
    assert (status["state"], status["bad_devices"][0]["gpu_uuid"]) == ("ended", "card0")


def test_no_object_can_write_outside_the_spool(store, url, tmp_path):
    store.client.put_object(
        Bucket="runs", Key=url.removeprefix("s3://runs/") + "/files/.state", Body=b"x"
    )

    refusal = sdcwatch("analyze", url, env=store.node(tmp_path, "reader"), status=2).stderr

    assert "has a file with the name '.state'" in refusal


@pytest.mark.parametrize(
    ("out", "change", "message"),
    [
        ("gs://runs/a", {}, "and not to gs://"),
        ("s3://key:s3cr3t-w0rd@runs/a", {}, "a store's URL is"),
        ("s3://runs/../a", {}, "a store's URL is"),
        ("s3://runs/a", {"AWS_SECRET_ACCESS_KEY": "wrong"}, "SignatureDoesNotMatch"),
        ("s3://runs/a", {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "credentials"),
    ],
)
def test_a_store_that_cannot_work_is_refused_before_the_job(store, tmp_path, out, change, message):
    env = store.node(tmp_path, "node") | change | {"HOME": str(tmp_path)}

    result = sdcwatch("run", "--out", out, "--", "echo", "started", env=env, status=2, cwd=tmp_path)

    assert message in result.stderr and "s3cr3t" not in result.stderr and result.stdout == ""
