"""Starts watching where the environment asks for it. sdcwatch.pth imports it under SDCWATCH_AUTO.

Every Python process of the job runs this, launchers and workers too, so it imports next to nothing
until an optimizer is made. It lies outside the package, since it must outlive a failed import.
"""

from __future__ import annotations

import os
import sys

from _sdcwatch_imports import ImportHooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any


def _is_set(name: str) -> bool:
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


def _load_gemm_shim() -> None:
    """Loads the shim for libraries that call cuBLAS themselves, before torch loads cuBLAS."""
    from importlib.util import find_spec

    try:
        if (find_spec("transformer_engine") or find_spec("apex")) and os.path.exists(
            shim := _own_file("lib/libsdcwatch_gemm.so")
        ):
            import ctypes

            ctypes.CDLL(shim, ctypes.RTLD_GLOBAL)
    except Exception as error:
        print(f"sdcwatch: warning: cannot load the cuBLAS shim: {error!r}", file=sys.stderr)


def _own_file(name: str) -> str:
    from importlib.util import find_spec

    spec: Any = find_spec("sdcwatch")
    return os.path.join(os.path.dirname(spec.origin), name)


def _hook_optimizers(module: ModuleType) -> None:
    """Wraps `Optimizer.__init__` for the life of the process. Torch has no hook for that."""
    import functools

    import _sdcwatch_loads

    _sdcwatch_loads.install()
    construct = module.Optimizer.__init__
    failed = False

    @functools.wraps(construct)
    def construct_and_watch(self: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal failed
        construct(self, *args, **kwargs)
        if failed or _is_set("SDCWATCH_DISABLE") or _is_helper():
            return
        try:
            from sdcwatch._runtime.auto import optimizer_made

            optimizer_made(self)
        except Exception as error:
            failed = True
            _give_up(error)

    module.Optimizer.__init__ = construct_and_watch


def _is_helper() -> bool:
    """Whether this is a data-loader worker, or a program that a watched rank has started."""
    import torch.distributed as dist
    from torch.utils.data import get_worker_info

    owner, _, world_size = os.environ.get("_SDCWATCH_OWNER", str(os.getpid())).partition(" ")
    # A lone process may train a little, and then start the ranks of a job.
    is_rank = world_size == "1" and dist.is_available() and dist.is_initialized()
    return (owner != str(os.getpid()) and not is_rank) or get_worker_info() is not None


def _give_up(error: Exception) -> None:
    """Warns, and has the `sdcwatch` program write a log for this rank, with the error as a gap."""
    import contextlib
    import subprocess

    import torch.distributed as dist

    why = f"not watched: {error}"
    line = f"sdcwatch: warning: {why}; training goes on, and the verdict will show a gap\n"
    print(line, end="", file=sys.stderr, flush=True)
    with contextlib.suppress(Exception):
        command = [_own_file("bin/sdcwatch"), "_unwatched", f"--why={why}"]
        if dist.is_available() and dist.is_initialized():
            command += [f"--rank={dist.get_rank()}", f"--world-size={dist.get_world_size()}"]
        quiet = subprocess.DEVNULL
        # Not for long, since the disk may be stalled.
        environment = os.environ | {"_SDCWATCH_PYTHON": sys.executable}
        subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=environment).wait(5)


def _export_to_other_nodes(runner: ModuleType) -> None:
    """DeepSpeed's launcher passes on only the variables with these prefixes."""
    runner.EXPORT_ENVS.append("SDCWATCH")


def _export_to_ray(ray: ModuleType) -> None:
    """Ray starts its workers from each node's own environment, and that of the job."""
    import functools

    connect = ray.init

    @functools.wraps(connect)
    def connect_and_export(*args: Any, runtime_env: Any = None, **kwargs: Any) -> Any:
        per_node = ("SDCWATCH_NODE_ID", "SDCWATCH_DEVICE_ID")
        ours = {
            n: v for n, v in os.environ.items() if n.startswith("SDCWATCH_") and n not in per_node
        }
        wanted = dict(runtime_env or {})
        wanted["env_vars"] = ours | (wanted.get("env_vars") or {})
        return connect(*args, runtime_env=wanted, **kwargs)

    vars(ray)["init"] = connect_and_export


if _is_set("SDCWATCH_AUTO") and not _is_set("SDCWATCH_DISABLE"):
    sys.meta_path.insert(
        0,
        ImportHooks(
            {
                "torch.optim.optimizer": _hook_optimizers,
                "deepspeed.launcher.runner": _export_to_other_nodes,
                "ray": _export_to_ray,
            },
            before={"torch": _load_gemm_shim},
        ),
    )
