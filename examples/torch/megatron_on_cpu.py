"""Lets Megatron-Core, which takes CUDA for granted, train on CPUs. Import it before Megatron."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

# The one change that GPUs need too: on import, Megatron-Core 0.16 names torch.jit.script, which
# torch has removed. It never calls it.
vars(torch.jit).setdefault("script", lambda function: function)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def create(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return create


def _cuda_type(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def patch() -> None:
    """Changes torch for the whole process. Call it before building the model."""
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    patches = (
        # Buffers are placed on the current GPU, or on "cuda" by name.
        (torch.cuda, "current_device", lambda: "cpu"),
        (torch, "tensor", _on_cpu(torch.tensor)),
        (torch, "zeros", _on_cpu(torch.zeros)),
        # The optimizers accept only types with names like "torch.cuda.FloatTensor".
        (torch.Tensor, "type", _cuda_type),
        # Attention switches the GPU's random state even when there is no dropout.
        (CudaRNGStatesTracker, "fork", lambda *_: contextlib.nullcontext()),
    )
    for owner, name, replacement in patches:
        setattr(owner, name, replacement)
    # Compiling Megatron's fused functions would take far longer than the training.
    torch.compiler.set_stance("force_eager")
