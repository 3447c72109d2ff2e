"""Reads and restores what decides a step's bits besides its tensors: settings, autocast and the
random generators. It also describes the platform."""

import contextlib
import functools
import operator
import os
import platform
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._frameworks import megatron
from .._torch.internals import set_deterministic

_FLAGS = (
    "cuda.matmul.fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "cudnn.conv.fp32_precision",
    "cudnn.deterministic",
    "cudnn.enabled",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.enabled",
)
_read_flags = operator.attrgetter(*_FLAGS)
_ATTENTION = ("flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp")
_LIBRARIES = ("megatron.core", "transformer_engine", "deepspeed", "transformers", "triton")
_VARIABLES = (
    "CUBLAS_WORKSPACE_CONFIG",
    "CUBLASLT_WORKSPACE_SIZE",
    "NVIDIA_TF32_OVERRIDE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "MKL_CBWR",
    "MKL_ENABLE_INSTRUCTIONS",
    "ONEDNN_MAX_CPU_ISA",
)


def settings() -> dict[str, Any]:
    """Torch's global switches that choose kernels or their precision."""
    values = dict(zip(_FLAGS, _read_flags(torch.backends), strict=True))
    values |= {name: getattr(torch.backends.cuda, f"{name}_enabled")() for name in _ATTENTION}
    values["deterministic"] = torch.are_deterministic_algorithms_enabled()
    values["threads"] = torch.get_num_threads()
    return values


def apply_settings(values: Mapping[str, Any]) -> None:
    for flag in filter(values.__contains__, _FLAGS):
        owner, _, name = flag.rpartition(".")
        setattr(operator.attrgetter(owner)(torch.backends), name, values[flag])
    for name in filter(values.__contains__, _ATTENTION):
        getattr(torch.backends.cuda, f"enable_{name}")(values[name])
    set_deterministic(values.get("deterministic", False), warn_only=True)
    torch.set_num_threads(max(1, min(values.get("threads", 1), 256)))


def apply_accumulation(name: str, device: torch.device) -> None:
    """Sets the accumulation type that a file of kept operands names.

    It matters because a product in TF32 runs on other hardware units than one in fp32.
    """
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    if name == "tf32":
        backend.matmul.fp32_precision = name
    elif name == "fp32" and device.type == "cuda":
        backend.matmul.allow_fp16_reduced_precision_reduction = False
        backend.matmul.allow_bf16_reduced_precision_reduction = False


def autocasts() -> dict[str, str]:
    """The type that each kind of device casts to, where it does."""
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {kind: str(torch.get_autocast_dtype(kind)).removeprefix("torch.") for kind in kinds}


@contextlib.contextmanager
def autocasting(types: Mapping[str, str], device: torch.device) -> Iterator[None]:
    name = types.get(device.type) or next(iter(types.values()), None)
    dtype = torch.float16 if name == "float16" else torch.bfloat16
    with torch.autocast(device.type, dtype, enabled=name is not None):
        yield


def generator_states(gpu: int) -> dict[str, Tensor]:
    """It does not wait for the GPU, since the host keeps a GPU generator's seed and offset."""
    states = {"cpu": torch.default_generator.get_state()}
    if gpu >= 0:
        states["cuda"] = torch.cuda.default_generators[gpu].get_state()
    megatron.add_generator_states(states)
    return states


def set_generator_states(states: Mapping[str, Tensor], device: torch.device) -> None:
    torch.manual_seed(0)
    torch.default_generator.set_state(states["cpu"].clone())
    if device.type != "cuda":
        return
    if "cuda" in states:
        torch.cuda.set_rng_state(states["cuda"].clone(), device)
    megatron.set_generator_states(states)


def platform_of(device: torch.device) -> dict[str, str]:
    """Devices give the same bits only if all of this is the same."""
    facts = {"torch": str(torch.__version__), "sdcwatch": _C.version}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        facts["device"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
        facts["cuda"] = str(torch.version.cuda)
        facts["cudnn"] = str(torch.backends.cudnn.version())
        facts["driver"] = _first_line("/sys/module/nvidia/version", "")
        facts["cublas"] = _describe_library("libcublasLt.so")
    else:
        model = _first_line("/proc/cpuinfo", "model name").partition(": ")[2] or platform.machine()
        facts["device"] = f"{model}, {torch.backends.cpu.get_cpu_capability()}"
    for name in _LIBRARIES:
        if name in sys.modules and (name != "triton" or device.type == "cuda"):
            facts[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
    return facts | {name: os.environ[name] for name in _VARIABLES if name in os.environ}


@functools.cache
def _first_line(path: str, start: str) -> str:
    with contextlib.suppress(OSError), open(path, errors="replace") as file:
        return next((line.strip() for line in file if line.startswith(start)), "")
    return ""


def _describe_library(library: str) -> str:
    """A loaded library's file name and size, which stand in for its version.

    Torch does not give cuBLAS's version, and the file's name has only the major one.
    """
    with contextlib.suppress(OSError), open("/proc/self/maps", errors="replace") as maps:
        for line in maps:
            if library in line:
                path = Path(line.split(maxsplit=5)[5].strip())
                return f"{path.name}, {path.stat().st_size} bytes"
    return "unknown"
