"""Verifies hand-written Triton kernels, such as Liger's."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _C
from .._torch.patching import Original, Patch, Session, is_instance
from .launch import Launch, has_indices, is_plain

# In a kernel's IR: addresses from integers, as in tables of pointers; calls with side effects, as
# of NVSHMEM; and the accesses by which kernels signal to other GPUs or wait for them.
_REACHES_OUT = re.compile(r"tt\.int_to_ptr|pure = false|isVolatile = true|tt\.atomic_\w+ .*\bsys\b")


@functools.lru_cache(maxsize=4096)
def _order_of(compiled: Any) -> _C.SumOrder | None:
    """None for a kernel that must not run twice."""
    text = compiled.asm["ttir"]
    # A loop on an atomic may wait for another stream, which never writes a check's copy.
    if _REACHES_OUT.search(text) or ("scf.while" in text and "tt.atomic_" in text):
        return None
    return _C.SumOrder.by_data if "tt.atomic_" in text else _C.SumOrder.unknown


class _TritonLaunch(Launch):
    def finish(self, result: Any) -> list[Tensor] | None:
        """`result` is the kernel as Triton has compiled it for these arguments."""
        if not hasattr(result, "asm") or (order := _order_of(result)) is None:
            return None
        self.order = _C.SumOrder.by_data if has_indices(self.tensors) else order
        self.variant = result.hash
        return []


def _is_constant(value: object) -> bool:
    return is_plain(value) or any(
        is_instance(value, "triton", path)
        for path in ("language.dtype", "language.constexpr", "runtime.JITFunction")
    )


def _prepare(run: Original, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launch | None:
    """Nothing declares what a kernel writes, so a check copies all of its tensors."""
    kernel, grid = args[0], kwargs["grid"]
    others = {key: value for key, value in kwargs.items() if key not in ("grid", "warmup")}

    # A function for the grid may read tensors, which a CUDA graph's copy of the call must not hold.
    if callable(grid):
        defaults = {each.name: each.default for each in kernel.params if each.has_default}
        grid = tuple(grid(defaults | dict(zip(kernel.arg_names, args[1:], strict=False)) | others))

    def origin() -> dict[str, Any]:
        return {"language": "triton", "name": kernel.__name__, "grid": list(map(int, grid))}

    again = functools.partial(run, kernel, grid=grid, warmup=False)
    launch = _TritonLaunch(
        f"triton::{kernel.__name__}", again, args[1:], others, lambda _: True, origin
    )
    launch.setting += "" if callable(kwargs["grid"]) else repr(grid)
    return launch if all(map(_is_constant, launch.constants)) and not kernel.pre_run_hooks else None


@functools.cache
def _hook_for(run: Original, name: str) -> Callable[..., Any]:
    return _C.verify_calls(run, f"triton::{name}", True, functools.partial(_prepare, run))


def _run(_session: Session, original: Original, kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_launch = not kwargs.get("warmup", True)
    return (_hook_for(original, kernel.__name__) if is_launch else original)(
        kernel, *args, **kwargs
    )


PATCHES = (Patch("triton.runtime.jit", "JITFunction.run", _run, "Triton kernels are not verified"),)
