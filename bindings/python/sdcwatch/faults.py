"""Makes this process compute wrongly, as a defective card does. docs/faults.md is the manual."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import torch
from torch import Tensor

from . import _C
from ._kernels.inductor import CompiledKernel, compiled_kernels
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
SITES = (*_OPS, "compiled")
_PASSES = {"forward_gemm": False, "backward_gemm": True}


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

    def __init__(self, _native: _C.Defect) -> None:
        self._native = _native
        self._is_removed = False
        self._heal: Callable[[], None] = lambda: None
        self._uninstall: list[Callable[[], None]] = []

    @property
    def strikes(self) -> int:
        """How many calls it has struck, second runs included."""
        return self._native.strikes

    def remove(self) -> None:
        self._is_removed = True
        self._heal()
        # Each kernel calls the one that was there before it, so they come off newest first.
        while _installed and _installed[-1]._is_removed:
            for uninstall in _installed.pop()._uninstall:
                uninstall()

    def _strike(self, tensors: Sequence[Tensor], shape: Sequence[int] | None) -> None:
        for tensor in () if self._is_removed else tensors:
            if shape is None or tensor.shape == tuple(shape):
                self._native.strike(tensor)

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.remove()


def inject(
    site: str = "gemm", *, shape: Sequence[int] | None = None, **fault: "Unpack[_Fault]"
) -> Defect:
    """Puts a fault inside the backend's kernels, where it strikes second runs too.

    `site` is one of `SITES`, the name of an op such as "aten::convolution" or "my::op", or that of
    compiled kernels such as "inductor::cpp_fused_gelu". With `shape`, only results of that shape
    are struck. Raises `ConfigError` for a bad argument.
    """
    if not isinstance(site, str) or "::" not in site:
        _require_one_of("site", site, SITES, ", and any op, such as aten::convolution")
    defect = Defect(_make_native(fault))
    if site == "collective":
        _inject_in_collectives(defect, shape)
    elif site == "compiled" or site.startswith("inductor::"):
        kernels = [k for k in compiled_kernels() if site in ("compiled", k.kind)]
        if not kernels:
            raise _C.ConfigError(f"no kernel of site {site!r} has been compiled yet")
        for kernel in kernels:
            _inject_in_compiled(defect, kernel, shape)
    else:
        _inject_in_ops(defect, site, shape)
    _installed.append(defect)
    return defect


def _inject_in_ops(defect: Defect, site: str, shape: Sequence[int] | None) -> None:
    on_gpu = torch.cuda.is_initialized()
    if site in _OPS:  # An op with no kernel of its own is composed of ops that have one.
        names = (op for op in _OPS[site] if internals.has_kernel(op, "CUDA" if on_gpu else "CPU"))
        ops = [(op.partition(".")[0], op.partition(".")[2]) for op in names]
    else:
        ops = internals.overloads_named(site)
    sizes = None if shape is None else list(shape)
    faulty = _C.FaultyOps(defect._native, ops, on_gpu, sizes, _PASSES.get(site))
    if faulty.count == 0:
        raise _C.ConfigError(f"site {site!r} names no op that has a kernel of its own")
    defect._heal = faulty.heal
    defect._uninstall.append(faulty.unregister)


def _inject_in_compiled(
    defect: Defect, kernel: CompiledKernel, shape: Sequence[int] | None
) -> None:
    """Strikes the last floating-point tensor that the kernel writes."""
    sound = kernel.launch

    def defective(*arguments: Any, **keywords: Any) -> Any:
        result = sound(*arguments, **keywords)
        tensors = ((i, each) for i, each in enumerate(arguments) if isinstance(each, Tensor))
        written = [each for i, each in tensors if kernel.writes(i) and each.is_floating_point()]
        defect._strike(written[-1:], shape)
        return result

    def install(launch: Callable[..., Any]) -> None:
        kernel.launch = launch
        kernel.install()

    install(defective)
    defect._uninstall.append(functools.partial(install, sound))


def _inject_in_collectives(defect: Defect, shape: Sequence[int] | None) -> None:
    backend = "CUDA" if torch.cuda.is_initialized() else "CPU"

    def defective(kernel: Any, keys: Any, received: Any, *arguments: Any, **keywords: Any) -> Any:
        result = kernel.call_boxed(keys, received, *arguments, **keywords)
        if defect._is_removed:
            return result
        _wait_for(result[-1])
        before = defect.strikes
        defect._strike(received if isinstance(received, list) else [received], shape)
        # Other streams wait for the collective alone, and must not read it before the strike.
        has_struck_gpu = backend == "CUDA" and defect.strikes != before
        if has_struck_gpu and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream().synchronize()
        return result

    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Torch warns of every kernel that is replaced.
        for op in _OPS["collective"]:
            kernel = functools.partial(defective, torch.library.get_kernel(op, backend))
            library.impl(op, kernel, backend, with_keyset=True, allow_override=True)
    defect._uninstall.append(functools.partial(internals.unregister_kernels, library))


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


def _wait_for(boxed: Any) -> None:
    """NCCL has no Work for a call that it has put in the current stream."""
    if (work := torch.distributed.Work.unbox(boxed)) is not None:
        work.wait()


def _require_one_of(what: str, name: object, names: tuple[str, ...], more: str = "") -> None:
    if name not in names:
        raise _C.ConfigError(f"unknown {what} {name!r}; there are {', '.join(names)}{more}")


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
