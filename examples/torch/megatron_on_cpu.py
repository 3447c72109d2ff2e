"""Lets Megatron-Core, which takes CUDA for granted, train on CPUs. Import it before Megatron."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import DeviceMesh

# The one change that GPUs need too: on import, Megatron-Core 0.16 names torch.jit.script, which
# torch has removed. It never calls it.
vars(torch.jit).setdefault("script", lambda function: function)
_mesh_from_group = DeviceMesh.from_group
_all_to_all: Callable[..., Any] = torch.distributed.all_to_all_single


class _Device(str):
    """Megatron passes the current device on as it is, and Megatron-FSDP formats it as an index."""

    def __format__(self, _specification: str) -> str:
        return "0"


class _Stream:
    """Stands in for streams and events. A CPU has done its work by the time that a call returns."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore(self, *_: Any) -> "_Stream":
        return self

    wait = wait_event = wait_stream = record = record_event = synchronize = _ignore


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _cpu_mesh(group: Any, device_type: str, *args: Any, **kwargs: Any) -> DeviceMesh:
    return _mesh_from_group(group, "cpu", *args, **kwargs)


def _exchange(*args: Any, **kwargs: Any) -> Any:
    sizes = {key: value.tolist() for key, value in kwargs.items() if torch.is_tensor(value)}
    return _all_to_all(*args, **kwargs | sizes)


def _cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def patch() -> None:
    """Changes torch for the whole process. Call it before building the model."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    patches = (
        # Buffers are placed on the current GPU, or on "cuda" by name.
        (torch.cuda, "current_device", lambda: _Device("cpu")),
        (DeviceMesh, "from_group", staticmethod(_cpu_mesh)),
        (torch, "tensor", _on_cpu(torch.tensor)),
        (torch, "zeros", _on_cpu(torch.zeros)),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        # Reductions and gathers have streams of their own.
        (torch.cuda, "Stream", _Stream),
        (torch.cuda, "Event", _Stream),
        (torch.cuda, "current_stream", _Stream),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.Tensor, "record_stream", lambda *_: None),
        # The optimizers accept only types with names like "torch.cuda.FloatTensor".
        (torch.Tensor, "type", _cuda_type),
        # Attention switches the GPU's random state even when there is no dropout.
        (CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
        # The counts of the experts' tokens become plain numbers only as they leave a GPU.
        (torch.distributed, "all_to_all_single", _exchange),
        # Without Transformer Engine, the router of 0.16 reads this name but never defines it.
        (moe_utils, "te_general_gemm", None),
    )
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # Compiling Megatron's fused functions would take far longer than the training.
    torch.compiler.set_stance("force_eager")
