"""A real S3 server, SeaweedFS, on the loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

INSTALLED = Path(__file__).resolve().parents[2] / "build/object-store/bin"


class ObjectStore:
    """It has the bucket `runs`. `env` has all that a client needs, and no other credentials."""

    def __init__(self, folder):
        self.weed = shutil.which("weed", path=f"{INSTALLED}:{os.environ['PATH']}")
        if self.weed is None:
            pytest.skip("SeaweedFS is not installed")
        self.boto3 = pytest.importorskip("boto3")
        self.folder = folder
        with contextlib.ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
            self.ports = [probe.getsockname()[1] for probe in probes]
        self.env = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports[6]}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "s3cr3t-w0rd",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "no_proxy": "127.0.0.1",
        }
        self.client = self.boto3.client(
            "s3",
            endpoint_url=self.env["AWS_ENDPOINT_URL"],
            aws_access_key_id="tester",
            aws_secret_access_key="s3cr3t-w0rd",
            config=self.boto3.session.Config(retries={"total_max_attempts": 1}, proxies={}),
        )

    def node(self, folder, name):
        """The environment of a node with a disk of its own."""
        return self.env | {"SDCWATCH_SPOOL": str(folder / f"disk-{name}")}

    def start(self):
        names = [
            f"{part}.port{kind}"
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        ]
        options = [f"-{name}={port}" for name, port in zip(names, self.ports, strict=True)]
        options += [
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-s3",
            "-s3.port.iceberg=0",
        ]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=100", "-volume.minFreeSpace=0"]
        options += ["-master.electionTimeout=500ms", "-master.raftHashicorp", f"-dir={self.folder}"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                [self.weed, "server", *options],
                cwd=self.folder,
                env=os.environ | self.env,
                stdout=log,
                stderr=log,
            )
        deadline = time.monotonic() + 120
        while True:
            try:
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket="runs")
                self.client.put_object(Bucket="runs", Key="ready", Body=b"x" * 4096)
                return
            except Exception:
                assert time.monotonic() < deadline and self.process.poll() is None, (
                    self.folder / "log"
                ).read_text()
                time.sleep(0.2)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def sizes(self, prefix):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=prefix)
        return {each["Key"]: each["Size"] for page in pages for each in page.get("Contents", ())}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
