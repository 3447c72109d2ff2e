"""The fleet's commands, one at a time."""

import json
import shutil
import sqlite3

import pytest
from conftest import BIN, ROOT, run, sdcwatch
from fleets import NODES, training
from servers import PASSWORD, free_port


def test_the_ledger_and_the_policy_pass_their_tests_on_postgresql(postgres):
    assert (
        "All tests passed" in run(BIN / "fleet_tests", env={"TEST_POSTGRES": postgres.url}).stdout
    )


def test_a_faulty_rank_quarantines_its_node_and_evidence_counts_once(fleet):
    fleet.train("good")
    fleet.train("bad", bad="gpu-3")
    assert fleet("ingest")["attempts"] == 2
    assert fleet.states() == {"gpu-3": "quarantined"}
    before = fleet("explain", "gpu-3")
    assert {(each["job_id"], each["rank"]) for each in before["evidence"]} == {("bad", 2)}
    [decision] = fleet.history("gpu-3", "card")
    assert decision["evidence"] == [each["id"] for each in before["evidence"]]

    assert fleet("ingest")["known"] == 2
    shutil.copytree(fleet.folder / "jobs/bad", fleet.folder / "copy")
    fleet("ingest", fleet.folder / "copy")

    after = fleet("explain", "gpu-3")
    assert (after["gpus"], after["history"]) == (before["gpus"], before["history"])
    assert [each["events"] for each in after["evidence"]] == [
        each["events"] for each in before["evidence"]
    ]


@pytest.mark.parametrize(("scanned_bytes", "state"), [(1 << 30, "quarantined"), (1, "watched")])
def test_replicas_convict_a_card_only_if_the_network_is_ruled_out(fleet, scanned_bytes, state):
    for job, step in (("first", "5"), ("second", "6")):
        train = training(fleet.folder / "jobs" / job, NODES, bad="gpu-3")
        settings = {"SDCWATCH_JOB_ID": job, "SDCWATCH_SCAN_BYTES_PER_STEP": str(scanned_bytes)}
        train[train.index("--faulty-step") + 1] = step
        run("env", "SDCWATCH_VERIFY=0", *train[2:], "--fault", "optimizer", env=settings)

    fleet("ingest")

    assert fleet.states() == {"gpu-3": state}


def test_one_unreadable_folder_keeps_no_other_out(fleet):
    fleet.train("bad", bad="gpu-3")
    result = fleet.text("ingest", fleet.folder / "absent", fleet.folder / "jobs/bad", status=2)

    assert "absent" in result.stderr
    assert fleet.states() == {"gpu-3": "quarantined"}


def test_only_act_tells_the_scheduler_and_starts_diagnostics(fleet):
    fleet.use_hook()
    fleet.set({"tests.diagnostics": ["echo", "checked {gpu} in {node}"]})
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")
    for command in ("plan", "apply"):
        assert [each["outcome"] for each in fleet(command)["actions"]] == ["planned"]
    assert fleet.told() == fleet.history("gpu-3", "diagnostics") == []

    fleet("apply", "--act")

    assert fleet("apply", "--act")["actions"] == []
    assert fleet.told() == ["gpu-3 quarantined"]
    [note] = fleet.history("gpu-3", "diagnostics")
    assert (note["outcome"], note["reason"]) == ("passed", "checked gpu-3-card0 in gpu-3")
    assert "has not passed" in fleet.text("release", "gpu-3", "--act", status=2).stderr
    fleet("release", "gpu-3", "--act", "--override", "reseated")
    assert fleet.told()[1:] == ["gpu-3 healthy"]


def test_a_replaced_card_s_node_comes_back_after_the_site_s_test(fleet):
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")
    fleet("retire", "gpu-3-card0")
    assert "tests.acceptance" in fleet.text("test", "gpu-3", status=2).stderr
    fleet.set({"tests.acceptance": ["false"]})
    fleet("test", "gpu-3", status=1)
    fleet.text("release", "gpu-3", status=2)
    fleet.set({"tests.acceptance": ["true"]})
    fleet("test", "gpu-3")
    fleet("release", "gpu-3")
    assert fleet.states() == {}

    fleet.train("again")

    assert [each["guard"] for each in fleet("ingest")["warnings"]] == ["retired_card"]


def test_a_storm_takes_no_node_out(fleet):
    fleet.use_hook()
    for node in NODES[:3]:
        fleet.train(node, bad=node)
    fleet("ingest")
    fleet("apply", "--act")

    assert fleet.told() == []
    assert "3 nodes had proofs across the fleet" in fleet("status")["breaker"]["reason"]
    fleet("reset-breaker", "--reason", "rolled back", "--act")
    assert (fleet("status")["breaker"], fleet.told()) == (None, [])


@pytest.mark.parametrize("name", ["a 'b' \"c\"; $(touch x)", "--all", "gpu-[1-4]", "\x1b[2J\nb"])
def test_an_odd_name_stays_text_and_reaches_no_command(fleet, name):
    fleet.use_hook()
    fleet.set({"tests.acceptance": ["touch", str(fleet.folder / "ran"), "{node}"]})
    run(BIN / "odd_names", fleet.folder / "jobs/odd", name)
    fleet("ingest")
    fleet("repair", "--", name)

    [action] = fleet("apply", "--act", status=1)["actions"]

    assert (action["node_id"], action["outcome"]) == (name, "failed")
    assert fleet.states() == {name: "in_repair"}
    assert fleet("explain", "--", name)["evidence"][0]["job_id"] == name
    assert "\x1b" not in fleet.text("explain", "--", name).stdout + fleet.text("status").stdout
    assert fleet.text("test", "--", name, status=None).returncode != 0
    assert fleet.told() == [] and not (fleet.folder / "ran").exists()


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("[guards]\n\nmax_uot = 3", "line 3: there is no setting guards.max_uot"),
        ("\n[gaurds]\nmax_out = 3", "line 2: there is no setting gaurds"),
        ("[guards]\nmax_out = 2.5", "line 2: guards.max_out must be a whole number"),
        (
            "[guards]\nmax_out_share = 10",
            "line 2: guards.max_out_share must be a number from 0 to 1",
        ),
        ("[policy]\nwatch_score = nan", "line 2: policy.watch_score must be a number"),
        ('[dispatch]\nact = "false"', "line 2: dispatch.act must be true or false"),
        ('[dispatch]\nscheduler = "k8s"', "line 2: dispatch.scheduler must be one of"),
        ('evidence = "a"', "line 1: evidence must be a list"),
        ('[service]\nlisten = "9464"', "line 2: service.listen must be an IP address"),
        (f'\nledger = "postgresql://u:{PASSWORD}@h', "line 2: "),
        (f"\nledger = postgresql://u:{PASSWORD}@h", "line 2: "),
        ("a = " + "[" * 5000, "line 1: "),
        ("#" * 65537, "is over 64 KiB"),
        ("a" + ".a" * 5000 + " = 1", "over 2000 full stops; that limit keeps dotted keys"),
    ],
    ids=lambda text: text[:30],
)
def test_a_mistyped_setting_is_refused_with_its_line(fleet, text, error):
    fleet.config.write_text(text)
    said = fleet.text("status", status=2).stderr

    assert error in said and PASSWORD not in said


def test_settings_from_another_system_read_the_same(fleet):
    fleet.train("bad", bad="gpu-3")
    fleet.config.write_bytes(b"\xef\xbb\xbf" + fleet.config.read_bytes().replace(b"\n", b"\r\n"))
    fleet("ingest")

    assert fleet.states() == {"gpu-3": "quarantined"}


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://u:{0}@127.0.0.1:{1}/d",
        "postgres://127.0.0.1:{1}/d?password={0}",
        "postgresql://u:a@{0}@127.0.0.1:{1}/d",
        "postgresql://u:a/{0}@127.0.0.1:{1}/d",
        "postgresql://u:{0}%zz@127.0.0.1:{1}/d",
        "postgresql://u:a {0}@127.0.0.1:{1}/d",
        "mysql://u:{0}@127.0.0.1:{1}/d",
        "host=127.0.0.1 port={1} password={0}",
    ],
)
def test_a_password_is_never_printed(url):
    url = url.format(PASSWORD, free_port())
    for words in (["--ledger", url], [url], [f"--legder={url}"], ["--config", url]):
        result = sdcwatch("fleet", "status", *words, status=2)
        assert result.stderr and PASSWORD not in result.stderr + result.stdout


def test_what_is_no_ledger_is_refused_and_left_alone(fleet):
    assert "does not exist" in fleet.text("status", status=2).stderr
    fleet.train("good")
    (fleet.folder / "fleet.db").write_text("notes\n" * 100)

    assert "not a database" in fleet.text("ingest", status=2).stderr
    assert (fleet.folder / "fleet.db").read_text() == "notes\n" * 100


def test_a_ledger_of_format_1_opens_whole(fleet):
    sample = ROOT / "tests/data/ledger-v1"
    with sqlite3.connect(fleet.folder / "fleet.db") as ledger:
        ledger.executescript(sample.with_suffix(".sql").read_text())
    expected = json.loads(sample.with_suffix(".json").read_text())

    found = fleet("explain", "gpu-3")

    for key in ("gpus", "evidence", "history"):
        for now, then in zip(found[key], expected[key], strict=True):
            assert now.items() >= then.items()


def test_a_card_that_fails_its_test_waits_for_a_release_and_a_lost_host_is_no_verdict(fleet):
    fleet.ail("gpu-3", "pcie")
    fleet.set({"tests.acceptance": ["sh", "-c", "exit 255"]})
    assert "no verdict" in fleet.text("test", "gpu-3", status=2).stderr
    assert fleet.states() == {"gpu-3": "derated"}

    fleet.set({"tests.acceptance": ["false"]})
    fleet("test", "gpu-3", status=1)

    assert fleet.states() == {"gpu-3": "in_repair"}
    assert "drains no node" in fleet.text("apply", "--act").stderr
    assert "still takes jobs" in fleet.incidents("ticket", 1)
    assert "'stauts'" in fleet.text("stauts", status=2).stderr
