"""A fleet under test: its settings, its jobs and its service."""

import contextlib
import json
import os
import re
import signal
import subprocess
import time
import urllib.request

import pytest
from conftest import BIN, run, sdcwatch
from servers import eventually

NODES = [f"gpu-{number}" for number in range(1, 5)]
STRANGER = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
HOOK = """#!/bin/sh
cd "$(dirname "$0")"
[ ! -e away ] || { echo the scheduler is away >&2; exit 1; }
if [ "$1" = get ]; then
  { echo "$2 healthy"; cat told; } | awk -v node="$2" '$1 == node { s = $2 } END { print s }'
elif [ "$1" = vacant ]; then
  [ -e busy ] && echo no || echo yes
else
  echo "$2 $3" >>told
fi
"""


def training(out, nodes, bad=None, steps=30):
    """The example, with a rank on each node. The card of the node `bad` computes wrongly."""
    fault = ["--faulty-rank", nodes.index(bad), "--faulty-step", 5] if bad in nodes else []
    words = ["--out", out, "--ranks", len(nodes), "--nodes", ",".join(nodes), "--steps", steps]
    return ["env", "SDCWATCH_VERIFY=0.2", *map(str, [BIN / "train_cpu", *words, *fault])]


class Fleet:
    def __init__(self, folder):
        self.folder = folder
        self.env = {}
        self.settings = {"ledger": "fleet.db", "evidence": ["jobs/*"]}
        self.set({"service.interval_seconds": 0.05, "service.listen": "127.0.0.1:0"})
        self.processes = contextlib.ExitStack()

    def set(self, settings):
        self.settings |= settings
        lines = (f"{name} = {json.dumps(value)}\n" for name, value in self.settings.items())
        self.config.write_text("".join(lines))

    @property
    def config(self):
        return self.folder / "fleet.toml"

    def use_hook(self):
        (self.folder / "hook").write_text(HOOK)
        (self.folder / "told").touch()
        self.set({"dispatch.scheduler": "hook", "dispatch.hook": ["sh", str(self.folder / "hook")]})

    def told(self):
        return (self.folder / "told").read_text().splitlines()

    def text(self, command, *arguments, **options):
        words = ("fleet", command, "--config", self.config, *arguments)
        return sdcwatch(*words, env=self.env, **options)

    def __call__(self, command, *arguments, **options):
        return json.loads(self.text(command, "--json", *arguments, **options).stdout)

    def states(self):
        """Of the nodes that are not healthy."""
        nodes = self("status")["nodes"]
        return {node["node_id"]: node["state"] for node in nodes if node["state"] != "healthy"}

    def history(self, name, kind):
        return [note for note in self("explain", "--", name)["history"] if note["kind"] == kind]

    def train(self, job, nodes=NODES, **options):
        run(*training(self.folder / "jobs" / job, nodes, **options), env={"SDCWATCH_JOB_ID": job})

    def give_away(self, pattern, user=STRANGER):
        """Makes the files under `jobs` that match look as if that user had written them."""
        for path in (self.folder / "jobs").glob(pattern):
            os.chown(path, user, -1)

    def nodes(self):
        """Those that the ledger knows."""
        return [node["node_id"] for node in self("status")["nodes"]]

    def derate(self, node):
        self.set({"policy.derate_hours": 0})
        for job in ("first", "second", "third"):
            run(BIN / "nan_gradient", self.folder / "jobs" / job, node)
        self("ingest")
        assert self.states() == {node: "derated"}

    def ail(self, *finding, **details):
        self.report(*finding, **details, folder=self.folder / "jobs/nodes")
        self("ingest")

    def report(
        self,
        node,
        check,
        status="degraded",
        site=None,
        *,
        folder,
        model="NVIDIA H100",
        detail="seen",
    ):
        """A health report on the node's first card, with a finding from now."""
        at, gpu = time.time_ns() // 10**6, f"{node}-card0"
        finding = {"id": str(time.time_ns()), "check": check, "status": status, "site": site}
        finding |= {"grade": "suspicion", "events": 1, "node_id": node, "gpu_uuid": gpu}
        finding |= {"first_at_ms": at, "last_at_ms": at, "detail": detail}
        report = {"format": 1, "layer": "watch", "level": None, "node_id": node, "at_ms": at}
        report |= {"verdict": "failed", "gpus": [gpu], "models": {gpu: model}}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{finding['id']}.sdch").write_text(json.dumps(report | {"findings": [finding]}))

    def incidents(self, command, *arguments, **options):
        words = ("incidents", command, "--config", self.config, *map(str, arguments))
        printed = sdcwatch(*words, **options).stdout
        return json.loads(printed) if "--json" in arguments else printed

    def start(self, command, **options):
        process = subprocess.Popen(
            command, env=os.environ | self.env, start_new_session=True, **options
        )

        @self.processes.callback
        def end():
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # A job's ranks are its children.
            process.wait()

        return process

    def serve(self):
        return Service(self)


class Service:
    def __init__(self, fleet):
        self.path = fleet.folder / f"serve-{len(list(fleet.folder.glob('serve-*')))}.log"
        with self.path.open("w") as log:
            command = [BIN / "sdcwatch", "fleet", "serve", "--config", fleet.config, "--act"]
            self.process = fleet.start(command, stdout=log, stderr=log)

    def log(self):
        return self.path.read_text()

    def address(self):
        return "127.0.0.1:" + eventually(lambda: re.search(r"on port (\d+)", self.log()))[1]

    def page(self):
        with urllib.request.urlopen(f"http://{self.address()}/metrics") as answer:
            return answer.read().decode()

    def awaits(self, **metrics):
        lines = {f"sdcwatch_fleet_{name} {value}" for name, value in metrics.items()}
        eventually(lambda: lines <= set(self.page().splitlines()))

    def kill(self):
        self.process.kill()
        self.process.wait()
