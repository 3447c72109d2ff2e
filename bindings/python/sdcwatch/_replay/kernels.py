"""Finds or builds a kept kernel that is no op of aten's.

A file of operands cannot have any code run by itself. It only chooses among the kernels of the
modules that the user has had imported, and its source is compiled only on request.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._capture.tensor_file import CaptureError
from .._kernels import functions
from .._torch.patching import is_instance


@dataclass(frozen=True)
class Code:
    """What the user allows a replay to run."""

    modules: Sequence[ModuleType] = ()
    runs_source: bool = False


def kernel_of(name: str, call: Mapping[str, Any], code: Code) -> Callable[..., Any]:
    """`call` is from `Launch.as_json`."""
    if "source" in call:
        if not code.runs_source:
            raise CaptureError(
                f"{name} is kept as source code; if you trust the file, add --run-source"
            )
        return _cpp(call) if call["language"] == "cpp" else _tuned(call)
    if call["language"] == "python":
        found = functions.find(name)
    else:
        named = (getattr(module, call["name"], None) for module in code.modules)
        launchers = (each[tuple(call["grid"])] for each in map(_untuned, named) if each)
        found = next(launchers, None)
    if found is None:
        raise CaptureError(f"{name} is not torch's; name the module that defines it with --import")
    return found


def value_of(given: Any, tensors: Sequence[Tensor]) -> Any:
    """An argument, from its JSON."""
    if isinstance(given, list):
        return tuple(value_of(member, tensors) for member in given)
    if not isinstance(given, dict):
        return given
    [(sort, content)] = given.items()
    if sort == "dict":
        return {key: value_of(member, tensors) for key, member in content.items()}
    if sort == "tensor":
        return tensors[content]
    if sort == "float":
        return float.fromhex(content)
    if sort == "dtype" and isinstance(dtype := getattr(torch, content, None), torch.dtype):
        return dtype
    raise CaptureError(f"an argument ({content}) could not be kept, so only its job can run it")


def _untuned(kernel: Any) -> Any:
    """The `JITFunction` under any autotuner, whose choice is among the kept arguments."""
    while is_instance(kernel, "triton.runtime", "KernelInterface"):
        if is_instance(kernel, "triton.runtime", "JITFunction"):
            return kernel
        kernel = kernel.fn
    return None


def _cpp(call: Mapping[str, Any]) -> Any:
    from torch._inductor.codecache import CppPythonBindingsCodeCache

    return CppPythonBindingsCodeCache.load_pybinding(call["types"], call["source"])


def _tuned(call: Mapping[str, Any]) -> Callable[..., Any]:
    """Inductor's Triton kernel, held to the job's configuration so that devices sum alike."""
    import triton
    from torch._inductor.codecache import PyCodeCache

    tuner = getattr(PyCodeCache.load(call["source"]), call["name"])
    tuner.configs = [triton.Config(**call["config"])]
    tuner.inductor_meta.update(dynamic_scale_rblock=False, coordinate_descent_tuning=False)
    return functools.partial(tuner.run, stream=torch.cuda.current_stream().cuda_stream)
