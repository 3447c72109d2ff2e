"""Whose evidence may speak for which node. The schedulers' own tests cover their records."""

import shutil

import pytest
from conftest import ROOT
from fleets import NODES, STRANGER, needs_root, training
from servers import eventually

pytestmark = needs_root


@pytest.fixture
def grant(fleet):
    """Sets the nodes on which the scheduler says that a user has had jobs."""
    fleet.use_hook()
    fleet.set({"trust.command": ["sh", "-c", f'cat "{fleet.folder}/used-by-$0"']})

    def write(*nodes, user=STRANGER):
        (fleet.folder / f"used-by-{user}").write_text("\n".join(nodes))

    write()
    return write


def refusal(fleet):
    [problem] = fleet("ingest", status=2)["problems"]
    return problem


def test_a_job_speaks_only_for_its_owner_s_nodes_and_the_rest_can_follow(fleet, grant):
    fleet.train("a", bad="gpu-3")
    fleet.give_away("a/**/*")
    grant("gpu-1", "gpu-2", "gpu-4")

    for _ in range(2):
        assert f"user {STRANGER} is not known to have had a job on gpu-3" in refusal(fleet)
    fleet("apply", "--act")
    assert (fleet.nodes(), fleet.told()) == (["gpu-1", "gpu-2", "gpu-4"], [])

    grant(*NODES)
    fleet("ingest")
    assert fleet.states() == {"gpu-3": "quarantined"}


@pytest.mark.parametrize(
    "setting",
    [
        {"trust.users": [str(STRANGER)]},
        {"trust.folders": ["jobs/[ab]"]},
        {"trust.folders": ["/"]},
        None,
    ],
)
def test_what_the_site_or_an_operator_vouches_for_is_not_checked(fleet, grant, setting):
    fleet.train("a", bad="gpu-3")
    fleet.give_away("a/**/*")
    assert "4 of its 4 ranks" in refusal(fleet)

    if setting:
        fleet.set(setting)
    else:
        fleet("ingest", fleet.folder / "jobs/a")

    assert fleet("ingest")["problems"] == []
    assert fleet.states() == {"gpu-3": "quarantined"}


@pytest.mark.parametrize(
    ("setting", "why"),
    [
        ({"trust.command": []}, "a hook cannot tell where jobs ran"),
        ({"trust.command": ["false"]}, "cannot run trust.command"),
        ({"dispatch.scheduler": "kubernetes"}, "set trust.namespaces or trust.folders"),
    ],
)
def test_without_a_record_nothing_is_trusted(fleet, grant, setting, why):
    fleet.train("a", bad="gpu-3")
    fleet.give_away("a/**/*")
    fleet.set(setting)

    assert why in refusal(fleet)
    assert fleet.nodes() == []


def test_a_trusted_user_who_does_not_exist_is_refused(fleet, grant):
    fleet.train("a")
    fleet.set({"trust.users": ["no-such-user"]})

    assert "trust.users names 'no-such-user'" in fleet.text("ingest", status=2).stderr


def test_one_stranger_s_log_makes_a_trusted_job_the_stranger_s(fleet, grant):
    fleet.train("a", bad="gpu-3")
    fleet.give_away("a/gpu-1/*")
    grant("gpu-1")

    assert "3 of its 4 ranks" in refusal(fleet)
    assert fleet.states() == {}


@pytest.mark.parametrize("why", ["anyone may write to", "is reached through a link"])
def test_a_file_with_no_one_writer_is_refused(fleet, grant, why):
    fleet.train("a", bad="gpu-3")
    node = fleet.folder / "jobs/a/gpu-3"
    if "link" in why:
        node.symlink_to(node.rename(fleet.folder / "elsewhere"))
    else:
        next(node.glob("*.sdcw")).chmod(0o666)

    assert why in refusal(fleet)
    assert fleet.nodes() == []


def test_a_trusted_file_does_not_vouch_for_the_log_that_it_has_replaced(fleet, grant):
    fleet.set({"service.patience_seconds": 0.2})
    fleet.train("a", bad="gpu-3")
    fleet.give_away("a/**/*")
    service = fleet.serve()
    service.awaits(unreadable_folders=1)

    for path in (fleet.folder / "jobs/a").glob("*/*"):
        (fleet.folder / "own").write_text("the service's own file")
        (fleet.folder / "own").replace(path)

    eventually(lambda: "has been replaced" in service.log())
    assert fleet.nodes() == []


def test_a_health_report_speaks_only_for_its_owner_s_nodes(fleet, grant):
    grant("gpu-1")
    for node in ("gpu-1", "gpu-2"):
        fleet.report(node, "pcie", folder=fleet.folder / "jobs/nodes")
    fleet.give_away("nodes/*")

    assert "had a job on gpu-2" in refusal(fleet)
    assert fleet.states() == {"gpu-1": "derated"}


@pytest.mark.parametrize(
    ("card", "is_gone", "why"),
    [
        ("gpu-2-card0", False, "the ledger has that card in gpu-2"),
        ("gpu-2/", True, "stands for another node"),
        ("gpu-2-card0", True, None),
    ],
)
def test_a_card_is_taken_only_from_a_node_that_is_gone(fleet, grant, card, is_gone, why):
    fleet.train("good")
    fleet("ingest")
    (fleet.folder / "told").write_text("gpu-2 unknown\n" if is_gone else "")
    grant("gpu-1")
    fleet.report("gpu-1", "pcie", folder=fleet.folder / "jobs/nodes")
    [report] = (fleet.folder / "jobs/nodes").iterdir()
    report.write_text(report.read_text().replace("gpu-1-card0", card))
    fleet.give_away("nodes/*")

    assert why in refusal(fleet) if why else fleet("ingest")["problems"] == []
    assert fleet.states() == ({} if why else {"gpu-1": "derated"})


@pytest.mark.parametrize("writer", [0, STRANGER, 54321])
def test_a_diagnosis_counts_only_from_the_job_s_owner_or_a_trusted_user(fleet, grant, writer):
    shutil.copytree(ROOT / "tests/data/v1/replayed", fleet.folder / "jobs/a")
    fleet.give_away("a/**/*")
    fleet.give_away("a/diagnoses/*", user=writer)
    for user in (STRANGER, writer):
        grant("n0", user=user)

    fleet("ingest", status=2 if writer == 54321 else 0)

    checks = {each["check"] for each in fleet("explain", "n0")["evidence"]}
    assert ("replay" in checks) == (writer != 54321)


def test_the_service_alerts_once_and_takes_a_running_job_in_when_it_may(fleet, grant, webhook):
    fleet.set({"service.patience_seconds": 1})
    grant("gpu-1", "gpu-3", "gpu-4")
    fleet.start(training(fleet.folder / "jobs/long", NODES, "gpu-2", steps=10**7))
    eventually(lambda: len(list(fleet.folder.glob("jobs/long/*/*.sdcw"))) >= 4)
    fleet.give_away("long/**/*")
    service = fleet.serve()
    service.awaits(live_jobs=1, unreadable_folders=1)
    eventually(lambda: webhook.taken and fleet.nodes())
    assert (fleet.nodes(), fleet.told()) == (["gpu-1", "gpu-3", "gpu-4"], [])

    grant(*NODES)

    eventually(lambda: len(webhook.taken) == 2)
    assert [each["outcome"] for each in webhook.taken] == ["untrusted", "quarantined"]
