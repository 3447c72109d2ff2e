"""The GPUs of the tests: this machine's if torch finds any, and else those of cudasim.

conftest.py hides real GPUs from the tests' own processes, so all that uses one is started from
here. Nothing is looked for until a test asks. Where real GPUs are too few, the ranks of a
`Launcher` share the first.
"""

import functools
import importlib.util
import json
import multiprocessing.connection
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import jobs
import pytest

CUDASIM = jobs.ROOT.parent / "shared/cudasim/run"
MOST_RANKS = 4

_ASK_TORCH = (
    "import json, torch; print(json.dumps([torch.cuda.device_count(), torch.version.cuda]))"
)


class _Machine(NamedTuple):
    devices: tuple[str, ...] = ()  # As CUDA_VISIBLE_DEVICES names them.
    is_simulated: bool = False
    lack: str = ""


def count():
    """How many devices a job can have."""
    return len(_machine().devices)


def simulated():
    return _machine().is_simulated


def need(devices=1, simulator=False):
    """Skips the calling test, with the reason, unless it can have that many devices of its own."""
    if _machine().lack:
        pytest.skip(f"needs a GPU or cudasim, but {_machine().lack}")
    if simulator and not simulated():
        pytest.skip("needs cudasim, which is used only where there is no GPU")
    if count() < devices:
        pytest.skip(f"needs {devices} GPUs")


def command(*words, devices=1, faults=(), stats=None, delay_us=None, sms=None):
    """Gives the command that runs `words` on that many devices, or skips the calling test.

    `faults` (a list), `stats`, `delay_us` and `sms` are cudasim's options. The first two need it,
    and real GPUs ignore the others.
    """
    need(devices, simulator=bool(faults or stats))
    path = [Path(__file__).parent, jobs.EXAMPLES, os.environ.get("PYTHONPATH")]
    start = [
        "env",
        f"CUDA_VISIBLE_DEVICES={','.join(_machine().devices[:devices])}",
        "CUBLAS_WORKSPACE_CONFIG=:4096:8",  # Deterministic algorithms need it.
        f"PYTHONPATH={os.pathsep.join(str(folder) for folder in path if folder)}",
    ]
    if simulated():
        start += [CUDASIM, "--torch", f"--devices={devices}"]
        start += [f"--fault={fault}" for fault in faults]
        start += [f"--stats={stats}"] if stats else []
        start += [f"--delay-us={delay_us}"] if delay_us is not None else []
        start += [f"--sms={sms}"] if sms else []
    return [*map(str, start), *map(str, words)]


class Launcher:
    """As jobs.Launcher, but each rank sees all GPUs, and rank i is meant to take the i-th.

    Importing torch takes longer than most jobs, so one process does it, and forks their ranks.
    `modules` must not start CUDA. `options` are those of `command`.
    """

    def __init__(self, *modules, **options):
        serve = command(sys.executable, __file__, **{"devices": count()} | options)
        self._pipe, other_end = multiprocessing.Pipe()
        with other_end:
            descriptor = other_end.fileno()
            self._server = subprocess.Popen(
                [*serve, str(descriptor), *modules], pass_fds=[descriptor]
            )

    def __call__(self, ranks, function, *arguments, env=None):
        if ranks > count():
            function = functools.partial(jobs.on_a_shared_gpu, function)
        self._pipe.send((ranks, function, arguments, env))
        results, self.output = self._pipe.recv()
        # cudasim reports a bad access or a race through the status of a rank that has a result.
        assert results is not None and "ended first, with status" not in self.output, self.output
        return results

    def close(self):
        self._pipe.send(None)
        self._server.wait()


def _serve(pipe, modules):
    launch = jobs.Launcher(*modules)
    try:
        while job := pipe.recv():
            ranks, function, arguments, env = job
            try:
                results = launch(ranks, function, *arguments, env=env)
            except AssertionError:
                results = None
            pipe.send((results, launch.output))
    except EOFError:  # The tests were killed.
        pass
    finally:
        launch.close()


@functools.cache
def _machine():
    chosen = os.environ["HIDDEN_GPUS"]
    unhide = (
        ["-u", "CUDA_VISIBLE_DEVICES"] if chosen == "all" else [f"CUDA_VISIBLE_DEVICES={chosen}"]
    )
    answer = jobs.run("env", *unhide, sys.executable, "-c", _ASK_TORCH).stdout.splitlines()[-1]
    real, cuda_version = json.loads(answer)
    if real:
        names = map(str, range(real)) if chosen == "all" else chosen.split(",")[:real]
        return _Machine(tuple(names))
    if not CUDASIM.exists():
        return _Machine(lack="cudasim is not there")
    if not (cuda_version or "").startswith("13."):
        return _Machine(lack="this torch is not for CUDA 13")
    [extension] = Path(importlib.util.find_spec("sdcwatch").origin).parent.glob("prebuilt/*/_C.so")
    if "libcudart.so.13" not in jobs.run("readelf", "--dynamic", extension).stdout:
        return _Machine(lack="sdcwatch was not built with CUDA 13 and SDCWATCH_SHARED_CUDART")
    return _Machine(tuple(map(str, range(MOST_RANKS))), is_simulated=True)


if __name__ == "__main__":
    _serve(multiprocessing.connection.Connection(int(sys.argv[1])), sys.argv[2:])
