"""Serves one request of the `sdcwatch` program, on the node that has the devices.

The argument is the percent-encoded path or URL of the request, a JSON file.
"""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes

import torch
from torch import nn

from .. import _C
from .._capture.tensor_file import OPERANDS, CaptureError, TensorFile
from .._capture.writer import FORMAT
from . import bundle, devices, factory, job_command, remote, sandbox, sm_sets, trace
from .factory import NoSuchFunction, import_from
from .fake_process_group import init_fake_world
from .kernels import Code
from .operation import OperationReplay
from .step import StepReplay, choose_calls


def _replay_member(request: Any, files: list[TensorFile], index: int, store: Path) -> None:
    file = files[index]
    file.check_all()
    device, identity = devices.open_device(request["devices"][index % len(request["devices"])])
    if file.kind == OPERANDS or file.manifest["kind"] == "operation":
        modules = [import_from(place, "the kernel", place) for place in request["imports"]]
        code = Code(modules, request["runs_source"])
        return _run(OperationReplay(file, device, request["tile"], code), request, identity)
    manifests = [each.manifest for each in files]
    present = [manifest["rank"] for manifest in manifests]
    init_fake_world(file.manifest["rank"], file.manifest["world_size"], present, store)
    calls = choose_calls(manifests, request["step"])[index]

    def replay(models: dict[int, nn.Module], is_the_scripts: bool) -> None:
        if is_the_scripts:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            job_command.release_from_frameworks()
        for described in file.manifest["models"]:
            factory.load(models[described["number"]], described, file, device, is_the_scripts)
        _run(StepReplay(file, calls, models, device, present), request, identity)

    if request["factory"]:
        return replay(factory.build(request["factory"], file), False)
    # The command that the operator has agreed to is in the request, whatever the file says by now.
    sandbox.confine(store.with_name(f"rank{index}"), Path(request["out"]).parent, len(files) > 1)
    job_command.run(
        json.loads(request["commands"][index]),
        file.manifest,
        lambda models: _exit_after(lambda: replay(models, True)),
    )


def _run(work: trace.Work, request: Any, identity: dict[str, Any]) -> None:
    if request["locates"]:
        sm_sets.locate(work, request["runs"], identity, Path(request["out"]))
        return
    like = request["like"] and Path(request["like"])
    trace.record(work, request["runs"], identity, Path(request["out"]), like)


def _replay(request: Any) -> None:
    """Runs each captured rank in its own process, since frameworks keep layouts in globals."""
    files = [TensorFile(Path(path), FORMAT, OPERANDS) for path in request["files"]]
    with tempfile.TemporaryDirectory() as folder:
        members = [
            multiprocessing.get_context("fork").Process(
                target=_as_member, args=(request, files, index, Path(folder, "store"))
            )
            for index in range(len(files))
        ]
        try:
            for member in members:
                member.start()
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
            while running := [m.sentinel for m in members if m.exitcode is None]:
                if any(member.exitcode for member in members):
                    break
                wait(running)
            for member in members:
                if (member.exitcode or 0) < 0:
                    raise CaptureError(f"the replay was ended by signal {-(member.exitcode or 0)}")
            if status := max(member.exitcode or 0 for member in members):
                sys.exit(status)
        finally:
            for member in filter(multiprocessing.process.BaseProcess.is_alive, members):
                member.kill()


def _as_member(*arguments: Any) -> None:
    _exit_after(lambda: _replay_member(*arguments))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    status = _status_of(work)
    sys.stdout.flush()
    os._exit(status)  # Tearing the process groups down could wait for a member that has gone.


def _status_of(work: Callable[[], None]) -> int:
    """Runs `work`, prints what goes wrong, and returns the exit status."""
    try:
        work()
        return 0
    except (CaptureError, OSError, _C.Error) as error:
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(error))
        print(f"sdcwatch: {text}\n", end="", file=sys.stderr, flush=True)
        return error.STATUS if isinstance(error, NoSuchFunction) else 2
    except Exception:
        traceback.print_exc()
        return 2


def _serve() -> None:
    with remote.request_at(os.fsdecode(unquote_to_bytes(sys.argv[1]))) as request:
        _carry_out(request)


def _carry_out(request: Any) -> None:
    if request["release"] != _C.version:
        raise CaptureError(
            f"the program is release {request['release']}, but the package {_C.version}"
        )
    os.environ["SDCWATCH_DISABLE"] = "1"  # A factory may share code with the job, `watch` included.
    if "bundle" in request:
        bundle.write(request)
    else:
        _replay(request)


sys.exit(_status_of(_serve))
