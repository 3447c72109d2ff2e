"""`sdcwatch fleet serve`, and what may befall it."""

import contextlib
import json
import random
import re
import shutil
import socket
import subprocess
import time
import urllib.error
import urllib.parse
import urllib.request

import pytest
from conftest import ROOT, run
from fleets import NODES, training
from servers import PASSWORD, Webhook, eventually, free_port

DEPLOY = ROOT / "deploy"
needs_prometheus = pytest.mark.skipif(not shutil.which("prometheus"), reason="no Prometheus")


@pytest.fixture(params=["sqlite", "postgres"])
def either_ledger(request):
    if request.param == "postgres":
        request.getfixturevalue("postgres")


def test_two_instances_act_once_and_one_takes_over(fleet, either_ledger, webhook):
    fleet.use_hook()
    first = fleet.serve()
    first.awaits(leader=1)
    second = fleet.serve()
    second.awaits(leader=0, ledger_up=1)

    fleet.train("bad", bad="gpu-3")
    eventually(lambda: webhook.taken and "done" in first.log())
    first.awaits(unsent_alerts=0)
    fleet("apply", "--act", status=None)
    first.kill()
    second.awaits(leader=1)
    fleet("release", "gpu-3", "--override", "reseated", "--act")
    eventually(lambda: len(webhook.taken) == 2 and len(fleet.told()) == 2)

    assert fleet.told() == ["gpu-3 quarantined", "gpu-3 healthy"]
    assert [each["outcome"] for each in webhook.taken] == ["quarantined", "on_probation"]
    second.process.terminate()
    assert second.process.wait() == 0


def test_kills_at_any_point_lose_nothing_and_repeat_nothing(fleet, either_ledger, webhook):
    fleet.use_hook()
    for job in range(4):
        fleet.train(str(job), bad="gpu-3" if job == 2 else None)
    reference = fleet.folder / "reference.db"
    fleet("ingest", "--ledger", reference)

    # Ever longer lives, so that the kills sweep through the work at any machine's speed.
    chance, life = random.Random(1), 0.002
    while not (webhook.taken and fleet.told()):
        service = fleet.serve()
        time.sleep(life * chance.uniform(0.5, 1))
        service.kill()
        life *= 1.04
        assert life < 60
    fleet.serve().awaits(leader=1, pending_actions=0, unsent_alerts=0, live_jobs=0)

    assert fleet.told() == ["gpu-3 quarantined"]
    assert len({each["key"] for each in webhook.taken}) == 1
    assert [note["outcome"] for note in fleet.history("gpu-3", "action")] in (["done"], ["reached"])
    for node in NODES:
        found, expected = fleet("explain", node), fleet("explain", node, "--ledger", reference)
        assert found["evidence"] == expected["evidence"]
        assert found["gpus"][0]["exposure_hours"] == expected["gpus"][0]["exposure_hours"]
    assert len(fleet.history("gpu-3", "node")) == 1


def test_the_database_the_scheduler_and_the_webhook_go_away_and_return(fleet, postgres, webhook):
    fleet.use_hook()
    service = fleet.serve()
    service.awaits(leader=1)
    postgres.crash()
    (fleet.folder / "away").touch()
    webhook.status = 503
    service.awaits(ledger_up=0, leader=0)
    assert "sdcwatch_fleet_nodes" not in service.page()  # Unknown is not healthy.
    fleet.train("bad", bad="gpu-3")

    postgres.start()
    service.awaits(ledger_up=1, pending_actions=1)
    eventually(lambda: len(webhook.refused) > 2)
    assert (fleet.states(), fleet.told()) == ({"gpu-3": "quarantined"}, [])
    (fleet.folder / "away").unlink()
    webhook.status = 200
    service.awaits(pending_actions=0, unsent_alerts=0)

    assert fleet.told() == ["gpu-3 quarantined"]
    assert sorted(each["outcome"] for each in webhook.taken) == ["dispatch", "quarantined"]
    assert "the scheduler is away" in service.log() and "with status 503" in service.log()
    assert PASSWORD not in service.log() + service.page() + json.dumps(webhook.taken)


def test_a_node_leaves_while_its_one_long_job_still_runs(fleet):
    fleet.use_hook()
    service = fleet.serve()
    job = fleet.start(training(fleet.folder / "jobs/long", NODES, "gpu-2", steps=10**7))

    eventually(lambda: "gpu-2 quarantined" in fleet.told())

    assert job.poll() is None
    service.awaits(live_jobs=1)
    assert fleet.states() == {"gpu-2": "quarantined"}


def test_idle_and_slow_clients_hold_up_neither_a_scrape_nor_the_service(fleet):
    fleet.use_hook()
    service = fleet.serve()
    service.awaits(leader=1)
    host, port = service.address().split(":")

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(socket.create_connection((host, port))) for _ in range(100)]
        for client in clients[::2]:
            client.sendall(b"GET /metrics HTTP/1.1\r\n")
        assert "sdcwatch_fleet_leader 1" in service.page()
        # The scrape did not wait for the server to drop the others: they are still served.
        for client in clients[::2]:
            client.sendall(b"Host: fleet\r\n\r\n")
            assert client.recv(12) == b"HTTP/1.1 200"
        fleet.train("bad", bad="gpu-3")
        eventually(fleet.told)
        trickling = stack.enter_context(socket.create_connection((host, port)))
        trickling.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
        service.page()  # By now the connection before it has been accepted.
        service.process.terminate()

        def trickle():
            with contextlib.suppress(OSError):
                trickling.sendall(b"x")
            return service.process.poll() is not None

        eventually(trickle)
        assert service.process.returncode == 0


def test_only_metrics_are_served_and_a_port_has_one_instance(fleet):
    address = fleet.serve().address()
    fleet.set({"service.listen": address})

    with pytest.raises(urllib.error.HTTPError, match="404"):
        urllib.request.urlopen(f"http://{address}/other")
    assert "(service.listen): Address already in use" in fleet.text("serve", status=2).stderr


def test_an_alert_goes_over_tls_only_to_a_server_that_is_trusted(fleet):
    key, certificate = fleet.folder / "key.pem", fleet.folder / "certificate.pem"
    subject = ["-subj", "/CN=hook", "-addext", "subjectAltName=IP:127.0.0.1"]
    files = ["-keyout", key, "-out", certificate]
    run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, *files)
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")

    with Webhook(tls=(certificate, key)) as webhook:
        fleet.set({"service.webhook": webhook.url})
        said = fleet.text("apply", status=1).stderr
        assert "certificate" in said and "127.0.0.1" not in said and not webhook.taken
        fleet.env["CURL_CA_BUNDLE"] = str(certificate)
        eventually(lambda: fleet("apply") and webhook.taken)


def test_an_alert_goes_through_the_proxy_of_the_environment(fleet, webhook):
    fleet.train("bad", bad="gpu-3")
    fleet("ingest")

    with Webhook() as proxy:
        fleet.env |= {"http_proxy": f"http://127.0.0.1:{proxy.server_port}"}
        fleet.env |= {"no_proxy": "", "NO_PROXY": ""}
        fleet("apply")

    assert ([each["outcome"] for each in proxy.taken], webhook.taken) == (["quarantined"], [])


@needs_prometheus
def test_prometheus_scrapes_it_and_the_rules_and_the_dashboard_work(fleet):
    fleet.train("bad", ["gpu-1", "gpu-2", 'a"b\\c', "gpu-4"], bad='a"b\\c')
    service = fleet.serve()
    eventually(lambda: "node_out{" in service.page())
    run("promtool", "check", "metrics", input=service.page())
    config = fleet.folder / "prometheus.yaml"
    scrape = {"job_name": "fleet", "static_configs": [{"targets": [service.address()]}]}
    every = {"scrape_interval": "200ms", "evaluation_interval": "200ms"}
    rules = [str(DEPLOY / "alerts.yaml")]
    config.write_text(
        json.dumps({"global": every, "scrape_configs": [scrape], "rule_files": rules})
    )
    address = f"127.0.0.1:{free_port()}"
    command = ["prometheus", f"--config.file={config}", f"--web.listen-address={address}"]
    fleet.start([*command, f"--storage.tsdb.path={fleet.folder}/db"], stderr=subprocess.DEVNULL)

    def query(expression):
        url = f"http://{address}/api/v1/query?query={urllib.parse.quote(expression)}"
        try:
            with urllib.request.urlopen(url) as answer:
                return json.load(answer)["data"]["result"]
        except OSError:
            return None

    [alert] = eventually(lambda: query('ALERTS{alertstate="firing"}'))
    assert (alert["metric"]["alertname"], alert["metric"]["node"]) == ("SdcwatchNodeOut", 'a"b\\c')
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        assert query(target["expr"]) or query(target["expr"]) == [], target
    used = (DEPLOY / "alerts.yaml").read_text() + json.dumps(panels)
    for name in re.findall(r"sdcwatch_fleet_\w+", used):
        assert f"# TYPE {name} " in service.page()


@needs_prometheus
@pytest.mark.parametrize(
    ("change", "alert"),
    [
        ({}, None),
        ({"acting": 0, "pending_actions": 1}, None),
        ({"pending_actions": 1}, "SchedulerUntold"),
        ({"scheduler_up": 0}, "SchedulerUntold"),
        ({"leader": 0}, "NoLeader"),
        ({"last_pass_timestamp_seconds": 0}, "NoLeader"),
        ({"breaker_tripped": 1}, "BreakerTripped"),
        ({'refusals{guard="max_out",urgent="true"}': 1}, "RefusesToAct"),
        ({'refusals{guard="follows_job",urgent="false"}': 1}, None),
        ({'warnings{guard="retired_card",urgent="true"}': 1}, "NeedsAttention"),
        ({"unreadable_folders": 1}, "EvidenceUnreadable"),
        ({"unsent_alerts": 1}, "AlertsUnsent"),
    ],
)
def test_each_trouble_fires_its_own_alert(tmp_path, change, alert):
    well = {"leader": 1, "acting": 1, "scheduler_up": 1, "pending_actions": 0}
    values = well | {"last_pass_timestamp_seconds": 3600} | change
    series = [{"series": f"sdcwatch_fleet_{k}", "values": f"{v}+0x60"} for k, v in values.items()]
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "1h",
        "exp_samples": [{"labels": f'{{alertname="Sdcwatch{alert}"}}', "value": 1}]
        if alert
        else [],
    }
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    path = tmp_path / "rules.yaml"
    path.write_text(json.dumps({"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [case]}))

    assert "SUCCESS" in run("promtool", "test", "rules", path).stdout


def test_the_example_settings_are_accepted(fleet):
    fleet.train("good")
    shutil.copy(DEPLOY / "fleet.toml", fleet.config)

    assert fleet("ingest", fleet.folder / "jobs/good", "--ledger", fleet.folder / "db")["attempts"]
