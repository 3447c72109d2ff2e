import pytest
from conftest import BIN, run
from fleets import NODES, training
from servers import Webhook, eventually


@pytest.fixture
def site(fleet):
    """Its commands write to one log, and fail if a file says so."""
    fleet.use_hook()
    script = 'cd "$0"; echo "$@" >>log; [ ! -e "$1" ] || exit "$(cat "$1")"'
    for setting, words in {
        "remedies.reset": ["reset", "{gpu}"],
        "remedies.reboot": ["reboot", "{node}"],
        "remedies.requeue": ["requeue", "{job}"],
        "tests.acceptance": ["test", "{node}"],
    }.items():
        fleet.set({setting: ["sh", "-c", script, str(fleet.folder), *words]})
    fleet.set({f"remedies.{name}": True for name in ("ecc", "timeout", "throttling")})
    fleet.set({"remedies.reboot_minutes": 0})
    (fleet.folder / "log").touch()
    fleet.train("good")
    return fleet


def ran(site):
    return (site.folder / "log").read_text().splitlines()


def outcomes(site, **options):
    return [each["outcome"] for each in site("apply", "--act", **options)["remedies"]]


def test_nothing_is_reset_while_it_is_off_in_a_dry_run_or_under_a_job(site):
    site.set({"remedies.ecc": False})
    site.ail("gpu-3", "ecc")
    assert outcomes(site) == []
    site.set({"remedies.ecc": True})
    site("apply")
    (site.folder / "busy").touch()
    assert outcomes(site) == ran(site) == []

    (site.folder / "busy").unlink()

    assert outcomes(site) == ["reset", "released"]
    assert ran(site) == ["reset gpu-3-card0", "test gpu-3"]
    assert site.told() == ["gpu-3 derated", "gpu-3 quarantined", "gpu-3 healthy"]
    assert site.incidents("show", 1, "--json")["state"] == "remediated"


@pytest.mark.parametrize("fault", ["a proof", "worn-out memory"])
def test_its_release_clears_no_other_fault_that_is_taken_in_later(site, fault):
    if fault == "a proof":
        run(*training(site.folder / "late", NODES, "gpu-3"), env={"SDCWATCH_JOB_ID": "late"})
    else:
        site.report("gpu-3", "row_remap", "failed", folder=site.folder / "late")
    site.ail("gpu-3", "ecc")
    assert outcomes(site) == ["reset", "released"]

    site("ingest", site.folder / "late")

    assert site.states() == {"gpu-3": "quarantined"}
    assert site.incidents("show", "#02", "--json")["state"] == "open"


@pytest.mark.parametrize("why", ["old card", "the driver asks", "the reset fails"])
def test_it_reboots_where_a_reset_will_not_do(site, why):
    site.ail("gpu-3", "ecc", model="Tesla V100-SXM2" if why == "old card" else "NVIDIA H100")
    if why == "the driver asks":
        site.ail("gpu-3", "xid", site="Xid 154", detail="changed to 0x2 (Node Reboot Required)")
    (site.folder / "reset").write_text("1")

    assert outcomes(site) == ["rebooted", "released"]
    tried = ["reset gpu-3-card0"] if why == "the reset fails" else []
    assert ran(site) == [*tried, "reboot gpu-3", "test gpu-3"]


@pytest.mark.parametrize("why", ["its test fails", "it comes back"])
def test_what_it_cannot_cure_goes_to_a_person(site, why):
    site.ail("gpu-3", "ecc")
    if why == "it comes back":
        outcomes(site)
        site.ail("gpu-3", "ecc")
    (site.folder / "test").write_text("1")

    with Webhook() as webhook:
        site.set({"service.webhook": webhook.url})
        assert outcomes(site, status=1)[-1] == "escalated"

    assert (webhook.taken[-1]["outcome"], webhook.taken[-1]["runbook"]) == (
        "escalated",
        "ecc-errors",
    )
    assert outcomes(site) == [] and ran(site) == ["reset gpu-3-card0", "test gpu-3"]
    assert site.states() == {"gpu-3": "quarantined"}


def test_a_remedy_that_keeps_waiting_raises_one_alert(site, webhook):
    (site.folder / "busy").touch()
    site.ail("gpu-3", "ecc")

    def alerts():
        site("apply", "--act")
        return [each["reason"] for each in webhook.taken if each["kind"] == "remedy"]

    assert alerts() == []
    site.set({"remedies.wait_minutes": 0})
    assert alerts() == alerts() == ["it is still waiting, since work is left on the node"]


def test_a_guard_holds_a_remedy_back_too(site):
    for node in NODES[:3]:
        site.ail(node, "ecc")

    site("apply", "--act", status=None)

    assert site("status")["breaker"] and ran(site) == []


def test_the_service_requeues_a_hung_job_once_its_node_is_out(site):
    site.set({"service.patience_seconds": 0.2})
    run(BIN / "hung_job", site.folder / "jobs/a", *NODES[:3], env={"SDCWATCH_JOB_ID": "4711"})
    site.serve()

    eventually(lambda: site.told() == ["gpu-2 quarantined", "gpu-2 healthy"])
    assert ran(site) == ["requeue 4711", "test gpu-2"]


def test_a_throttling_node_is_derated_and_left_to_cool(site):
    site.ail("gpu-3", "throttling", "noticed")

    assert outcomes(site) == ["vacated"]
    assert (site.told(), ran(site)) == (["gpu-3 derated"], [])


@pytest.mark.parametrize("remedy", ["ecc", "timeout", "throttling"])
def test_a_drill_times_each_step_and_touches_nothing(site, remedy):
    drill = site("drill", remedy)

    steps = [(step["kind"], step["outcome"]) for step in drill["steps"]]
    assert drill["passed"] and drill["is_simulated"]
    assert steps.index(("action", "done")) < steps.index(("remedy", "released"))
    assert sum(step["seconds"] for step in drill["steps"]) <= drill["seconds"] + 1e-6
    assert site.told() == ran(site) == [] and not (site.folder / "fleet.db").exists()


def test_a_drill_on_a_node_needs_act_and_fails_if_a_command_does(site):
    site("ingest")
    (site.folder / "test").write_text("1")

    assert "--act" in site.text("drill", "ecc", "--node", "gpu-3", status=2).stderr
    assert not site("drill", "ecc", "--node", "gpu-3", "--act", status=1)["passed"]
    assert site.incidents("show", 1, "--json")["is_drill"]
