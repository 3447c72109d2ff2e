"""Runs jobs as real gloo processes, forked from one that has imported the framework already."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples/torch"
PROGRAM = Path(sys.executable).with_name("sdcwatch")
TIMEOUT_SECONDS = 1800 if os.environ.get("SLOW_TESTS") else 300

slow = pytest.mark.skipif(not os.environ.get("SLOW_TESTS"), reason="slow; set SLOW_TESTS=1")


class Launcher:
    """Calling it runs `function(*arguments)` on each rank, and gives the results in their order."""

    def __init__(self, *modules):
        self._pipe, other_end = multiprocessing.Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._pipe.close()
                os.setpgid(0, 0)
                for module in modules:
                    importlib.import_module(module)
                while job := other_end.recv():
                    other_end.send(_run_ranks(*job))
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        other_end.close()

    def __call__(self, ranks, function, *arguments, env=None):
        self._pipe.send((ranks, function, arguments, {k: str(v) for k, v in (env or {}).items()}))
        results, self.output = self._pipe.recv()
        assert len(results) == ranks, self.output
        return results

    def close(self):
        self._pipe.send(None)
        os.waitpid(self._pid, 0)
        with contextlib.suppress(ProcessLookupError):  # Torch's checkpoint writers outlive a rank.
            os.killpg(self._pid, signal.SIGKILL)


def seed_torch():
    """Torch seeds itself at random, and a test must meet the same numbers in every run."""
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


def _run_ranks(ranks, function, arguments, env):
    with tempfile.TemporaryDirectory() as folder, socket.socket() as reserved:
        # Bound but not listening, it keeps the port from other tests, and rank 0 can still have it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        env = env | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserved.getsockname()[1])}
        env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks)}
        running = set()
        for rank in range(ranks):
            if (pid := os.fork()) == 0:
                os.environ.update(env, RANK=str(rank), LOCAL_RANK=str(rank))
                _be_rank(Path(folder), rank, function, arguments)
            running.add(pid)
        failure = _wait(running)
        results = [
            pickle.loads(path.read_bytes()) for path in sorted(Path(folder).glob("*.pickle"))
        ]
        return results, (Path(folder) / "output").read_text(errors="replace") + failure


def _be_rank(folder, rank, function, arguments):
    status = 1
    try:
        output = os.open(folder / "output", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        sys.stdout = sys.stderr = open(output, "w", buffering=1)  # noqa: SIM115
        faulthandler.enable(output)
        faulthandler.register(signal.SIGALRM, output)  # Says where a job that hangs is waiting.
        signal.alarm(TIMEOUT_SECONDS - 5)
        os.chdir(folder)
        if loads := sys.modules.get("_sdcwatch_loads"):
            loads.take()  # What earlier tests have loaded.
        seed_torch()
        result = function(*arguments)
        if session := sys.modules.get("sdcwatch._runtime.session"):
            session._close_current()  # As atexit would.
        (folder / f"{rank:03}.pickle").write_bytes(pickle.dumps(result))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _wait(running):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    failed = ""
    while running:
        pid, status = os.waitpid(-1, os.WNOHANG)
        running.discard(pid)
        if not failed and (status != 0 or time.monotonic() > deadline):
            failed = f"process {pid} ended first, with status {os.waitstatus_to_exitcode(status)}"
        for other in running if failed else ():
            with contextlib.suppress(ProcessLookupError):
                os.kill(other, signal.SIGKILL)
        if pid == 0:
            time.sleep(0.02)
    return failed


def on_a_shared_gpu(function, *arguments):
    """NCCL refuses two ranks on one GPU of a host, so each rank poses as a host with one GPU."""
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"host{rank}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    os.environ.update(SDCWATCH_NODE_ID=f"host{rank}", SDCWATCH_DEVICE_ID=f"GPU-shared{rank}")
    return function(*arguments)


def watch_automatically():
    """As SDCWATCH_AUTO does, but for a torch that was imported before the fork."""
    os.environ["SDCWATCH_AUTO"] = "1"
    importlib.import_module("_sdcwatch_boot")._hook_optimizers(sys.modules["torch.optim.optimizer"])


def without_watch():
    """Makes an example into a script that does not mention sdcwatch, under `sdcwatch run`."""
    importlib.import_module("sdcwatch").watch = lambda *_: None
    watch_automatically()


def example(script, arguments, fault=None, automatic=False):
    """Runs an example as a rank. `fault` is a function of faults.py, and its arguments."""
    if automatic:
        watch_automatically()
    if fault:
        fault[0](*fault[1:])
    sys.argv = [script, *map(str, arguments)]
    runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def complaints_in(output):
    """All that sdcwatch has printed, but for the line with which every job starts."""
    lines = output.splitlines()
    return [line for line in lines if "sdcwatch:" in line and "sdcwatch: watching " not in line]


def weights_in(output):
    return sorted(line for line in output.splitlines() if ", weights " in line)


def run(*command, status=0, env=None, **options):
    """`status` None accepts any."""
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        text=True,
        errors="replace",
        timeout=TIMEOUT_SECONDS,
        env=os.environ | {k: str(v) for k, v in (env or {}).items()},
        **options,
    )
    assert status is None or result.returncode == status, result.stdout + result.stderr
    return result


def analyze(folder):
    result = run(PROGRAM, "analyze", folder, "--json", status=None)
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def dump(folder, *types, rank=0):
    lines = run(PROGRAM, "dump", folder, "--rank", rank).stdout.splitlines()
    return [row for row in map(json.loads, lines) if not types or row["type"] in types]


def assert_clean(folder, steps):
    verdict = analyze(folder)
    assert (verdict["findings"], verdict["gaps"], verdict["steps"]) == ([], [], steps)
    return verdict


def blamed(folder):
    fields = ("grade", "component", "rank", "first_step", "site")
    return [tuple(finding[field] for field in fields) for finding in analyze(folder)["findings"]]
