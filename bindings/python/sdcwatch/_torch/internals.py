"""Small uses of torch's private names, each behind a function."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .patching import Patch, is_instance

# The attributes under which torch's wrappers keep a module. They are no part of a weight's name.
WRAPPER_KEYS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")

# What `dynamo.py` needs. It cannot declare this itself, since `patching.py` is built on it.
PATCHES = (
    Patch(
        "torch",
        "_C._dynamo.eval_frame._FrameExecStrategy",
        None,
        "torch.compile may trace sdcwatch's hooks",
        needs=tuple(
            f"_C._dynamo.eval_frame.{name}" for name in ("_FrameAction", "set_code_exec_strategy")
        ),
    ),
)


def is_being_traced() -> bool:
    """Whether the compiler or a dispatch mode is running the model, perhaps on fake tensors."""
    return torch._C._len_torch_dispatch_stack() != 0 or torch.compiler.is_compiling()


def has_kernel(op: str, backend: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op, backend)


def overloads_of(op: object) -> list[tuple[str, str]] | None:
    """The full name and the name of each overload of an op. None for anything else."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        op = op._opoverload
    if isinstance(op, torch._ops.OpOverloadPacket):
        return [(op._qualified_op_name, overload) for overload in op._overload_names]
    if isinstance(op, torch._ops.OpOverload):
        return [(op._schema.name, op._schema.overload_name)]
    return None


def overloads_named(name: str) -> list[tuple[str, str]]:
    """The same for "aten::add", or for just one as in "aten::add.Tensor"."""
    full = (each for each in torch._C._dispatch_get_all_op_names() if each.startswith(name))
    parts = ((each, *each.partition(".")[::2]) for each in full)
    return [(base, overload) for each, base, overload in parts if name in (each, base)]


def unregister_kernels(library: torch.library.Library) -> None:
    library._destroy()


def version_of(tensor: Tensor) -> int:
    """A counter that torch raises whenever one of its own ops writes to the tensor."""
    return tensor._version


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Maps the tensors in nested containers and dataclasses, exactly as FSDP does when it casts."""
    from torch.distributed.utils import _apply_to_tensors

    return _apply_to_tensors(function, value)


def set_deterministic(is_on: bool, *, warn_only: bool) -> None:
    """Unlike `torch.use_deterministic_algorithms`, it does not import the compiler."""
    torch._C._set_deterministic_algorithms(is_on, warn_only=warn_only)


def process_group_named(name: Any) -> Any:
    return dist.distributed_c10d._resolve_process_group(name)


def wait_for(tensor: Any) -> Any:
    """The plain tensor behind the result of a functional collective. Others pass through."""
    module = "torch.distributed._functional_collectives"
    return tensor.wait() if is_instance(tensor, module, "AsyncCollectiveTensor") else tensor
