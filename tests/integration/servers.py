"""Real servers for the fleet's tests, each on a port of its own on the loopback."""

import contextlib
import glob
import json
import os
import shutil
import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[3] / "shared"
PASSWORD = "s3cr3t-w0rd"


def eventually(condition):
    """The limit only keeps a failure from hanging."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        if found := condition():
            return found
        time.sleep(0.05)
    raise AssertionError("it never happened")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def cluster(name):
    """Yields the environment of a throw-away Kubernetes or Slurm, with nodes gpu-1 to gpu-4."""
    script = SHARED / f"with-{name}"
    if not script.exists():
        pytest.skip(f"{script.name} is not there")
    hold = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"
    command = [script, sys.executable, "-c", hold]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        yield json.loads(holder.stdout.readline())


class Postgres:
    def __init__(self):
        found = glob.glob("/usr/lib/postgresql/*/bin/initdb") or [shutil.which("initdb")]
        if not found[0]:
            pytest.skip("PostgreSQL is not installed")
        self.programs = Path(found[0]).parent
        self.folder = Path(tempfile.mkdtemp())
        self.user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        if self.user:
            shutil.chown(self.folder, self.user)
        self.port = free_port()
        self.url = f"postgresql://fleet:{PASSWORD}@127.0.0.1:{self.port}/postgres"
        (self.folder / "password").write_text(PASSWORD)
        self._run("initdb", "-N", "-Ufleet", "-EUTF8", "-Ascram-sha-256", "--pwfile=password")

    def _run(self, program, *arguments, check=True):
        command = [self.programs / program, "-Ddata", *arguments]
        subprocess.run(
            command, cwd=self.folder, user=self.user, check=check, stdout=subprocess.DEVNULL
        )

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync=off"
        self._run("pg_ctl", "start", "-llog", "-o", options)

    def crash(self):
        self._run("pg_ctl", "stop", "-mimmediate", check=False)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)


class Webhook(HTTPServer):
    """Answers `status`, and keeps the alerts. `tls` is a certificate's path and its key's."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status = self.server.status
            kept = self.server.taken if status == 200 else self.server.refused
            kept.append(body | {"key": self.headers["Idempotency-Key"]})
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), self.Handler)
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, server_side=True)
        self.status, self.taken, self.refused = 200, [], []
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}/hook/{PASSWORD}"
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
