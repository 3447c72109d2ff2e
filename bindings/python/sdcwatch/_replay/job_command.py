"""Builds a capture's models by running the job's own script, up to its first forward pass."""

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from .._capture.tensor_file import CaptureError
from .._capture.weights import named_weights
from .._frameworks import FRAMEWORKS
from .._model.wrappers import unwrap
from .._torch.patching import instances_of

_MOST_SEARCHES = 64  # Each goes through the heap.
_ADVICE = "name a function that builds the model with --factory"


def run(
    command: Any, manifest: Any, replay: Callable[[dict[int, nn.Module]], NoReturn]
) -> NoReturn:
    """Calls `replay` with the models by their captured numbers, once the script has built them.

    The script is left standing in its call, so that none of its `finally` blocks runs. `replay`
    gets a thread of its own, which has none of the script's modes, such as autocast.
    """
    seen: set[int] = set()
    searches = iter(range(_MOST_SEARCHES))

    def take_over(module: nn.Module, _arguments: Any) -> None:
        if id(module) in seen or next(searches, None) is None:
            return
        seen.update(map(id, module.modules()))
        if (models := _find(manifest["models"], module)) is not None:
            hook.remove()
            threading.Thread(target=replay, args=(models,)).start()
            threading.Event().wait()

    hook = register_module_forward_pre_hook(take_over)
    try:
        _run_script(command, manifest)
    except BaseException as error:
        if not isinstance(error, SystemExit):
            traceback.print_exc()
        why = f"{type(error).__name__}: {error}"
        raise CaptureError(f"the job's command has failed ({why}); {_ADVICE}") from None
    classes = ", ".join(model["class"] for model in manifest["models"])
    raise CaptureError(f"the job's command has ended without calling its {classes}; {_ADVICE}")


def release_from_frameworks() -> None:
    """Makes the script's modules plain ones, whose weights are whole."""
    modules = instances_of([nn.Module])
    for framework in FRAMEWORKS:
        framework.release([module for module in modules if "_modules" in vars(module)])


def _run_script(command: Any, manifest: Any) -> None:
    os.environ.pop("SDCWATCH_RESUME_FROM", None)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "TORCHELASTIC_RUN_ID": "replay"}
    per_node = int(command["ranks_on_node"]) if command["ranks_on_node"].isdigit() else 1
    os.environ |= {
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(manifest["rank"] // max(1, per_node)),
    }
    os.dup2(os.open(os.devnull, os.O_RDWR), sys.stdout.fileno())
    torch.compiler.set_stance("force_eager")
    # Scripts hand the backend's name to libraries that know no fake one.
    backend = "nccl" if manifest["device"].startswith("cuda") else "gloo"
    vars(torch.distributed)["get_backend"] = lambda *_args, **_kwargs: backend
    os.chdir(command["folder"])
    script, *arguments = command["arguments"]
    if script == "-m":
        sys.path[0], sys.argv = command["folder"], arguments
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0], sys.argv = str(Path(script).resolve().parent), [script, *arguments]
        runpy.run_path(os.path.abspath(script), run_name="__main__")


def _find(described: list[Any], called: nn.Module) -> dict[int, nn.Module] | None:
    """Any module with the same weights will do, but the one that is being called comes first."""
    others = (module for module in instances_of([nn.Module]) if "_modules" in vars(module))
    free = list({id(m): m for m in (*called.modules(), *others) if unwrap(m) is m}.values())
    models = {}
    for model in described:
        if (found := next((module for module in free if _fits(module, model)), None)) is None:
            return None
        models[model["number"]] = found
        free = [module for module in free if module is not found]
    return models


def _fits(module: nn.Module, described: Any) -> bool:
    if type(module).__name__ != described["class"]:
        return False
    if any(getattr(weight, "_is_flat_param", False) for weight in module.parameters()):
        return True  # FSDP1 hides the weights' names.
    names = {name for name, _, _ in named_weights(module)}
    return described["weights"].keys() <= names and len(set(module.parameters())) <= len(
        described["weights"]
    ) + len(described["unused"])
