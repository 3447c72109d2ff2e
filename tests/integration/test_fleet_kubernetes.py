"""Against a real API server and scheduler, with the rights that the Helm chart gives."""

import json
import os
import shutil
from pathlib import Path

import pytest
from conftest import ROOT, run
from fleets import NODES
from servers import cluster, eventually

HELM = shutil.which("helm", path=f"{ROOT}/build/helm/bin:{os.environ['PATH']}")
pytestmark = pytest.mark.skipif(HELM is None, reason="Helm is not installed")
OPT_IN = {"sdcwatch/evict-after-proof": "true"}


class Kubernetes:
    def __init__(self, env):
        self.env = env

    def __call__(self, *words, **options):
        return run("kubectl", *words, env=self.env, **options)

    def helm(self, *options, **more):
        words = ("upgrade", "--install", "sdcwatch", ROOT / "deploy/helm", "--namespace=sdcwatch")
        return run(HELM, *words, *options, env=self.env, **more)

    def get(self, *words):
        return json.loads(self("get", *words, "--output=json").stdout)

    def create(self, version, kind, metadata, spec):
        made = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        self("create", "--filename=-", input=json.dumps(made))

    def submit(self, name, annotations=None):
        """A pod that fills a node."""
        gpus = {"limits": {"nvidia.com/gpu": 8}}
        spec = {"containers": [{"name": "train", "image": "train", "resources": gpus}]}
        metadata = {"name": name, "labels": {"pod": name}, "annotations": annotations}
        self.create("v1", "Pod", metadata, spec)

    def place_of(self, name):
        """None if the scheduler has found no room."""

        def is_decided():
            return self.get("pod", name)["status"].get("conditions")

        eventually(is_decided)
        return self.get("pod", name)["spec"].get("nodeName")

    def step(self):
        run("kubelet-step", env=self.env)

    def marks(self, name):
        node = self.get("node", name)
        taints = node["spec"].get("taints", [])
        return (
            node["metadata"]["labels"].get("sdcwatch/state"),
            {t["key"]: t["effect"] for t in taints if not t["key"].startswith("node.")},
            node["spec"].get("unschedulable", False),
        )


@pytest.fixture
def kube(fleet, postgres):
    with cluster("kubernetes") as env:
        kube = Kubernetes(env)
        kube("create", "namespace", "sdcwatch")
        kube("label", "namespace", "sdcwatch", "pod-security.kubernetes.io/enforce=restricted")
        assert kube.helm().stderr == ""
        token = kube("create", "token", "sdcwatch", "--namespace=sdcwatch").stdout.strip()
        own = fleet.folder / "kubeconfig"
        own.write_text(Path(env["KUBECONFIG"]).read_text())
        fleet.env = env | {"KUBECONFIG": str(own)}
        run("kubectl", "config", "set-credentials", "sdcwatch", "--token", token, env=fleet.env)
        run("kubectl", "config", "set-context", "--current", "--user=sdcwatch", env=fleet.env)
        assert "Forbidden" in run("kubectl", "get", "nodes", env=fleet.env, status=1).stderr
        fleet.set({"dispatch.scheduler": "kubernetes", "dispatch.avoid_watched": True})
        fleet.set({"trust.folders": ["jobs"]})
        yield kube


def test_a_bad_node_leaves_the_next_job_lands_elsewhere_and_a_release_returns_it(fleet, kube):
    kube("taint", "node", "gpu-3", "theirs=1:PreferNoSchedule")
    for rank in range(4):
        kube.submit(f"a-{rank}")
    fleet.train("a", [kube.place_of(f"a-{rank}") for rank in range(4)], bad="gpu-3")
    kube.step()
    fleet.serve()

    eventually(lambda: kube.marks("gpu-3")[2])
    taints = {"theirs": "PreferNoSchedule", "sdcwatch/state": "NoSchedule"}
    assert kube.marks("gpu-3") == ("quarantined", taints, True)
    assert not any("deletionTimestamp" in pod["metadata"] for pod in kube.get("pods")["items"])
    kube("delete", "pods", "--all", "--force")
    for rank in range(4):
        kube.submit(f"b-{rank}")
    places = [kube.place_of(f"b-{rank}") for rank in range(4)]
    assert set(places) == {"gpu-1", "gpu-2", "gpu-4", None}

    fleet("release", "gpu-3", "--override", "reseated")
    eventually(lambda: kube.place_of(f"b-{places.index(None)}") == "gpu-3")
    taints["sdcwatch/state"] = "PreferNoSchedule"
    assert kube.marks("gpu-3") == ("on_probation", taints, False)
    assert all(kube.marks(node) == (None, {}, False) for node in NODES if node != "gpu-3")


def test_an_eviction_honours_budgets_and_another_s_cordon_stays(fleet, kube):
    for rank in range(4):
        kube.submit(f"a-{rank}", OPT_IN)
    places = [kube.place_of(f"a-{rank}") for rank in range(4)]
    pod = f"a-{places.index('gpu-3')}"
    kube.step()
    budget = {"minAvailable": 1, "selector": {"matchLabels": {"pod": pod}}}
    kube.create("policy/v1", "PodDisruptionBudget", {"name": "budget"}, budget)
    eventually(lambda: kube.get("pdb", "budget")["status"].get("observedGeneration"))
    fleet.train("a", places, bad="gpu-3")
    fleet("ingest")

    def leaving():
        pods = (each["metadata"] for each in kube.get("pods")["items"])
        return [each["name"] for each in pods if "deletionTimestamp" in each]

    fleet("apply")
    assert kube.marks("gpu-3") == (None, {}, False)
    assert "disruption budget" in fleet("apply", "--act", status=1)["actions"][-1]["what"]
    assert kube.marks("gpu-3")[2] and leaving() == []
    kube("delete", "pdb", "budget")
    fleet("apply", "--act")
    assert leaving() == [pod]
    assert fleet("apply", "--act")["actions"] == []

    kube("uncordon", "gpu-3")
    kube("cordon", "gpu-3")
    fleet.set({"policy.probation_hours": 0})
    fleet("release", "gpu-3", "--override", "reseated", "--act")
    assert kube.marks("gpu-3") == (None, {}, True)
    assert "sdcwatch" not in json.dumps(kube.get("node", "gpu-3"))


def test_many_marked_nodes_take_few_calls_and_their_pods_are_still_found(fleet, kube):
    kube.submit("a", OPT_IN)
    busy = kube.place_of("a")
    names = [f"extra-{number}" for number in range(210)]
    items = [{"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}} for name in names]
    kube("create", "-f-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))
    for name in [*names, busy]:
        fleet.report(name, "pcie", "noticed", folder=fleet.folder / "jobs/nodes")
    fleet.set({"dispatch.scheduler": "none"})
    fleet("ingest")
    for name in [*names[:20], busy]:
        fleet("repair", name)
    calls = fleet.folder / "calls"
    counted = ["sh", "-c", f'echo $# >>{calls}; exec kubectl "$@"', "-"]
    fleet.set({"dispatch.scheduler": "kubernetes", "dispatch.kubectl": counted})

    actions = fleet("plan")["actions"]

    assert {each["node_id"] for each in actions} == {*names, busy}
    assert [each["node_id"] for each in actions if "evict" in each["what"]] == [busy]
    words = [int(count) for count in calls.read_text().split()]
    assert len(words) < 35 and max(words) <= 15  # kubectl slows down after 10 names.


def test_a_derated_node_takes_no_work_in_a_full_cluster_and_keeps_its_own(fleet, kube):
    for rank in range(4):
        kube.submit(f"a-{rank}", OPT_IN)
    pod = f"a-{[kube.place_of(f'a-{rank}') for rank in range(4)].index('gpu-3')}"
    fleet.derate("gpu-3")
    fleet("apply", "--act")

    assert kube.marks("gpu-3") == ("derated", {"sdcwatch/state": "NoSchedule"}, False)
    assert "deletionTimestamp" not in kube.get("pod", pod)["metadata"]
    kube("delete", "pod", pod, "--force")
    kube.submit("next")
    assert kube.place_of("next") is None


def test_a_namespace_speaks_only_for_the_nodes_on_which_its_pods_have_started(fleet, kube):
    shipped = kube.get("configmap", "sdcwatch", "--namespace=sdcwatch")["data"]["fleet.toml"]
    trust = "".join(line for line in shipped.splitlines(True) if line.startswith("trust."))
    del fleet.settings["trust.folders"]
    fleet.set({})
    fleet.config.write_text(fleet.config.read_text() + trust.replace("/evidence", "jobs"))
    kube("create", "namespace", "team")

    def bind(namespace, node):
        spec = {"nodeName": node, "containers": [{"name": "train", "image": "train"}]}
        kube.create("v1", "Pod", {"name": node, "namespace": namespace}, spec)

    bind("team", "gpu-1")
    bind("default", "gpu-3")
    kube.step()
    bind("team", "gpu-3")
    fleet.train("team", bad="gpu-3")
    fleet.report("gpu-4", "pcie", "noticed", folder=fleet.folder / "jobs/sdcwatch-health/nodes")

    [problem] = fleet("ingest", status=2)["problems"]

    assert "for 3 of its 4 ranks: namespace team is not known" in problem
    assert (fleet.nodes(), fleet.states()) == (["gpu-1", "gpu-4"], {"gpu-4": "watched"})
    kube.step()
    fleet("ingest", status=2)
    assert fleet.states()["gpu-3"] == "quarantined"


def test_the_charts_pods_are_admitted_and_its_settings_are_the_programs(fleet, kube):
    def settings():
        return kube.get("configmap", "sdcwatch", "--namespace=sdcwatch")["data"]["fleet.toml"]

    eventually(lambda: len(kube.get("pods", "--namespace=sdcwatch")["items"]) == 2)
    fleet.config.write_text(settings())
    ingested = fleet.text("ingest", "--ledger", fleet.folder / "chart.db", status=2)
    assert "none matches" in ingested.stderr
    assert "needs an image" in kube.helm("--set=health.fabric.enabled=true", status=1).stderr

    values = "evidence.url=s3://runs/evidence/,evidence.secret=store,fleet.act=true"
    values += ",health.watch.enabled=true,health.fabric.enabled=true,health.fabric.image=probe"
    # This server allows no privileged container.
    kube.helm("--set", values, "--set=health.watch.privileged=false")

    assert 'evidence = ["s3://runs/evidence/*/*"]\n' in settings() and "act = true" in settings()
    watch = kube.get("daemonset", "watch", "--namespace=sdcwatch-health")["spec"]["template"][
        "spec"
    ]
    assert watch["containers"][0]["args"][-1] == "s3://runs/evidence/sdcwatch-health/nodes"
    assert (watch["runtimeClassName"], len(watch["volumes"])) == ("nvidia", 1)
    assert kube.get("cronjob", "fabric", "--namespace=sdcwatch-health")["spec"]["schedule"]


def test_the_sample_job_replaces_a_pod_that_leaves_and_fails_when_it_is_given_up(kube):
    def pods():
        found = kube.get("pods", "--selector=batch.kubernetes.io/job-completion-index=2")["items"]
        return [pod["metadata"]["name"] for pod in found if pod["status"]["phase"] != "Failed"]

    def end(pod, code):
        ended = {"name": "train", "image": "x", "imageID": "", "ready": False, "restartCount": 0}
        ended["state"] = {"terminated": {"exitCode": code}}
        status = json.dumps({"status": {"phase": "Failed", "containerStatuses": [ended]}})
        kube("patch", "pod", pod, "--subresource=status", "--type=merge", "--patch", status)

    kube("apply", "--filename", ROOT / "deploy/training-job.yaml")
    [first] = eventually(pods)

    end(first, 75)
    [second] = eventually(pods)
    end(second, 69)

    [reason, *_] = eventually(lambda: kube.get("job", "train")["status"].get("conditions"))
    assert second != first and reason["reason"] == "PodFailurePolicy"


def test_a_reset_waits_for_the_node_s_pod_and_the_node_comes_back(fleet, kube):
    reset = fleet.folder / "reset"
    fleet.set({"remedies.ecc": True, "remedies.reset": ["touch", str(reset)]})
    fleet.set({"tests.acceptance": ["true"], "dispatch.avoid_watched": False})
    fleet.train("good")
    kube.submit("a")
    node = kube.place_of("a")
    # A Deployment's pod without a GPU does not hold the reset up.
    spec = {"nodeName": node, "containers": [{"name": "dns", "image": "dns"}]}
    template = {"metadata": {"labels": {"app": "dns"}}, "spec": spec}
    replicas = {"replicas": 0, "selector": {"matchLabels": {"app": "dns"}}}
    kube.create("apps/v1", "ReplicaSet", {"name": "dns"}, replicas | {"template": template})
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "dns"}
    owner["uid"] = kube.get("replicaset", "dns")["metadata"]["uid"]
    kube.create("v1", "Pod", {"name": "dns", "ownerReferences": [owner]}, spec)
    fleet.ail(node, "ecc")

    fleet("apply", "--act")
    assert kube.marks(node)[2] and not reset.exists()
    kube("delete", "pod", "a", "--force")

    fleet("apply", "--act")
    assert kube.marks(node) == (None, {}, False) and reset.exists()
