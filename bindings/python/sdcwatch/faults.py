"""Makes this process compute wrongly, as a defective card does. docs/faults.md is the manual."""

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from . import _C
from ._torch import internals

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

__all__ = ["EFFECTS", "SITES", "SPREADS", "TRIGGERS", "Defect", "corrupt", "inject"]

EFFECTS = tuple(_C.Effect.__members__)
SPREADS = tuple(_C.Spread.__members__)
TRIGGERS = tuple(_C.Trigger.__members__)

_GEMMS = [f"aten::{op}{out}" for op in ("mm", "addmm", "bmm", "baddbmm") for out in ("", ".out")]
_ATTENTION = (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
)
_OPS = {
    "gemm": _GEMMS,
    "forward_gemm": _GEMMS,
    "backward_gemm": _GEMMS,
    "attention": [f"aten::_scaled_dot_product_{kind}" for kind in _ATTENTION],
    "normalization": [
        "aten::native_layer_norm",
        "aten::native_group_norm",
        "aten::_fused_rms_norm",
    ],
    "activation": ["aten::gelu", "aten::silu", "aten::relu", "aten::tanh"],
    "optimizer": [
        "aten::addcdiv_",
        "aten::_foreach_addcdiv_.ScalarList",
        "aten::_fused_adam_",
        "aten::_fused_adamw_",
        "aten::_fused_sgd_",
    ],
    "collective": ["c10d::allreduce_", "c10d::_allgather_base_", "c10d::_reduce_scatter_base_"],
}
SITES = tuple(_OPS)


class _Fault(TypedDict, total=False):
    effect: str
    spread: str
    trigger: str
    period: int
    rate: float
    growth: float
    skipped_calls: int
    max_strikes: int
    fixed: bool
    seed: int


_DEFAULTS: dict[str, Any] = {
    "effect": "low_mantissa_bit",
    "spread": "one",
    "trigger": "any",
    "period": 32,
    "rate": 1.0,
    "growth": 0.0,
    "skipped_calls": 0,
    "max_strikes": 2**64 - 1,
    "fixed": False,
    "seed": 0,
}
_installed: list["Defect"] = []  # Keeps their libraries, and so their kernels, alive.


class Defect:
    """What `inject` returns. It lasts until `remove`, or the end of its `with` block."""

    def __init__(self, _native: _C.Defect, _library: torch.library.Library) -> None:
        self._native = _native
        self._library = _library
        self._is_removed = False

    @property
    def strikes(self) -> int:
        """How many calls it has struck, second runs included."""
        return self._native.strikes

    def remove(self) -> None:
        self._is_removed = True
        # Each kernel calls the one that was there before it, so they come off newest first.
        while _installed and _installed[-1]._is_removed:
            internals.unregister_kernels(_installed.pop()._library)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.remove()


def inject(
    site: str = "gemm", *, shape: Sequence[int] | None = None, **fault: "Unpack[_Fault]"
) -> Defect:
    """Puts a fault inside the backend's kernels, where it strikes second runs too.

    With `shape`, only results of that shape are struck. Raises `ConfigError` for a bad argument.
    """
    _require_one_of("site", site, SITES)
    native = _make_native(fault)
    backend = "CUDA" if torch.cuda.is_initialized() else "CPU"
    library = torch.library.Library(_OPS[site][0].partition("::")[0], "IMPL")

    defect = Defect(native, library)

    def corrupt_result(result: Any, arguments: tuple[Any, ...]) -> None:
        in_backward = internals.is_in_backward_pass()
        if defect._is_removed or site == ("forward_gemm" if in_backward else "backward_gemm"):
            return
        if site == "collective":
            _wait_for(result[-1])
        written = arguments[0] if site in ("optimizer", "collective") else result
        tensors = (
            written
            if isinstance(written, list)
            else [written[0] if isinstance(written, tuple) else written]
        )
        before = native.strikes
        for tensor in tensors:
            if shape is None or tensor.shape == tuple(shape):
                native.strike(tensor)
        # Other streams wait for the collective alone, and must not read it before the strike.
        has_struck_gpu = site == "collective" and backend == "CUDA" and native.strikes != before
        if has_struck_gpu and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of every kernel that is replaced.
        for op in _OPS[site]:
            # An op with no kernel of its own is composed of ops that have one.
            if internals.has_kernel(op, backend):
                kernel = _followed_by(torch.library.get_kernel(op, backend), corrupt_result)
                library.impl(op, kernel, backend, with_keyset=True, allow_override=True)
    _installed.append(defect)
    return defect


def corrupt(tensor: Tensor, **fault: "Unpack[_Fault]") -> None:
    """Strikes a tensor at rest, such as a weight. Autograd does not notice."""
    if timing := sorted({"rate", "growth", "skipped_calls", "max_strikes"} & set(fault)):
        raise _C.ConfigError(f"corrupt strikes once, and so takes no {timing[0]}")
    native = _make_native(fault)
    native.strike(tensor)
    if native.strikes == 0:
        raise _C.ConfigError(
            "only a plain, dense tensor of float16, bfloat16, float32 or float64 can be struck"
        )


def _followed_by(kernel: Any, after: Callable[[Any, tuple[Any, ...]], None]) -> Callable[..., Any]:
    def defective(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        result = kernel.call_boxed(keys, *arguments, **keywords)
        after(result, arguments)
        return result

    return defective


def _wait_for(boxed: Any) -> None:
    """NCCL has no Work for a call that it has put in the current stream."""
    if (work := torch.distributed.Work.unbox(boxed)) is not None:
        work.wait()


def _require_one_of(what: str, name: object, names: tuple[str, ...]) -> None:
    if name not in names:
        raise _C.ConfigError(f"unknown {what} {name!r}; there are {', '.join(names)}")


def _make_native(fault: Any) -> _C.Defect:
    for name, value in fault.items():
        _require_one_of("argument", name, tuple(_DEFAULTS))
        if type(_DEFAULTS[name]) is int and not (isinstance(value, int) and 0 <= value < 2**64):
            raise _C.ConfigError(f"{name} must be a whole number from 0 up, but is {value!r}")
        if type(_DEFAULTS[name]) is float and not isinstance(value, int | float):
            raise _C.ConfigError(f"{name} must be a number, but is {value!r}")
    given = _DEFAULTS | fault
    for name, enum in (("effect", _C.Effect), ("spread", _C.Spread), ("trigger", _C.Trigger)):
        _require_one_of(name, given[name], tuple(enum.__members__))
        given[name] = enum.__members__[given[name]]
    return _C.Defect(*given.values())
