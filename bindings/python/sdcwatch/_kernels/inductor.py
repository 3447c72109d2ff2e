"""Verifies the kernels that Inductor has generated, for a GPU or a CPU.

A compiled graph is a Python module, whose `call` launches each kernel by a global name. Those
globals are replaced once a step has ended. So nothing changes in how Inductor compiles, tunes or
caches, and graphs that were compiled before watching began are reached too.
"""

import ast
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .. import _C
from .._torch.patching import Patch, is_instance, lookup
from .launch import Launch, has_indices, is_plain

_CPP = re.compile(
    r"^(\w+) = async_compile\.cpp_pybinding\((\[.*?\]), r?'''(.*?)'''\)", re.MULTILINE | re.DOTALL
)
# Atomics, stores to an index that was loaded, and workspaces that blocks share.
_ORDER_BY_DATA = re.compile(
    r"atomic_|tl\.store\(\w+ \+ \([^,]*tmp|out_ptr\d+\[[^\]]*tmp|ws_ptr|sem_ptr"
)
_REACHES_OUT = re.compile(r"symm_mem|nvshmem|volatile|inline_asm\w*\([^)]*is_pure=False|scope=.sys")

PATCHES = (
    Patch(
        "torch._inductor.codecache",
        "PyCodeCache",
        None,
        "compiled kernels are not verified",
        needs=("PyCodeCache.modules.append",),
    ),
)
# Cooperative reductions meet at a barrier, and templates and scans may wait for other blocks too.
_UNSYNCHRONISED = ("POINTWISE", "REDUCTION", "PERSISTENT_REDUCTION")
_WAITS = re.compile(r"grid_barrier|lookback|semaphore")


class CompiledKernel:
    """One kernel of one graph. `launch` runs it, and `install` makes the graph call that."""

    def __init__(self, module: ModuleType, name: str, launch: Callable[..., Any]) -> None:
        self.name = name
        self.kind = "inductor::" + re.sub(r"_\d+$", "", name)
        self.launch = launch
        self._module = module
        self._original = vars(module)[name]
        self._own_launch = launch
        self._is_verified = False

    def writes(self, index: int | str) -> bool:
        raise NotImplementedError

    def install(self, is_verified: bool | None = None) -> None:
        self._is_verified = self._is_verified if is_verified is None else is_verified
        launch = self.launch
        if self._is_verified:
            launch = _C.verify_calls(launch, self.kind, True, self._prepare)
        is_untouched = launch is self._own_launch
        vars(self._module)[self.name] = self._original if is_untouched else self._as_global(launch)

    def _as_global(self, launch: Callable[..., Any]) -> Any:
        return launch

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launch | None:
        raise NotImplementedError


class _CppKernel(CompiledKernel):
    def __init__(self, module: ModuleType, name: str, types: list[str], source: str) -> None:
        super().__init__(module, name, vars(module)[name])
        self._types = types
        self._source = source

    def writes(self, index: int | str) -> bool:
        return isinstance(index, str) or not self._types[index].startswith("const ")

    @functools.cached_property
    def _variant(self) -> str:
        return hashlib.sha256(self._source.encode()).hexdigest()

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launch | None:
        def origin() -> dict[str, Any]:
            return {"language": "cpp", "types": self._types, "source": self._source}

        launch = Launch(f"inductor::{self.name}", self.launch, args, kwargs, self.writes, origin)
        races = "#pragma omp" in self._source and _ORDER_BY_DATA.search(self._source)
        launch.order = _C.SumOrder.by_data if races else _C.SumOrder.fixed
        launch.variant, launch.is_generated = self._variant, True
        return launch


class _Tuner:
    """Stands in for a `CachingAutotuner`, which is left as it is since Inductor pickles it."""

    def __init__(self, tuner: Any, run: Callable[..., Any]) -> None:
        self.run = run
        self._tuner = tuner

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tuner, name)


class _TritonKernel(CompiledKernel):
    def __init__(self, module: ModuleType, name: str) -> None:
        self._tuner = vars(module)[name]
        super().__init__(module, name, self._tuner.run)
        self._is_hand_written = self._tuner.heuristic_type.name == "USER_AUTOTUNE"
        if self._is_hand_written:
            self.kind = "triton::" + self.kind.removeprefix("inductor::")

    def writes(self, index: int | str) -> bool:
        if self._is_hand_written or isinstance(index, str):
            return True
        name = self._tuner.fn.arg_names[index]
        return not name.startswith("in_ptr") or name in self._tuner.mutated_arg_names

    @functools.cached_property
    def _source(self) -> str:
        """With the functions that a hand-written kernel calls."""
        if self._is_hand_written:
            return Path(self._tuner.filename).read_text()
        return str(self._tuner.fn.src)

    def _is_risky(self, launch: Launch) -> bool:
        """With no IR to read, whatever could be an address or a wait is taken for one."""
        return (
            any(tensor.dtype in (torch.int64, torch.uint64) for tensor in launch.tensors)
            or any(isinstance(each, int) and each >= 2**32 for each in launch.constants)
            or ("while " in self._source and "atomic_" in self._source)
        )

    def _origin(self) -> dict[str, Any]:
        config = self._tuner.launchers[0].config
        return {
            "language": "triton",
            "name": self._tuner.fn.__name__,
            "source": Path(self._tuner.filename).read_text(),
            "config": {key: getattr(config, key) for key in ("kwargs", "num_warps", "num_stages")},
        }

    def _run(self, *args: Any) -> Any:
        return self.launch(*args, stream=torch.cuda.current_stream().cuda_stream)

    def _as_global(self, launch: Callable[..., Any]) -> Any:
        return _Tuner(self._tuner, launch)

    def _prepare(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launch | None:
        stream = torch.cuda.current_stream().cuda_stream
        if len(self._tuner.launchers) != 1 or kwargs != {"stream": stream}:
            return None
        config = self._tuner.launchers[0].config
        launch = Launch(f"inductor::{self.name}", self._run, args, {}, self.writes, self._origin)
        launch.is_generated = not self._is_hand_written
        if _REACHES_OUT.search(self._source) or (self._is_hand_written and self._is_risky(launch)):
            return None
        if _ORDER_BY_DATA.search(self._source) or (
            self._is_hand_written and has_indices(launch.tensors)
        ):
            launch.order = _C.SumOrder.by_data
        elif launch.is_generated:
            launch.order = _C.SumOrder.fixed
            launch.has_independent_blocks = (
                self._tuner.heuristic_type.name in _UNSYNCHRONISED
                and not _WAITS.search(self._source)
            )
        launch.variant = f"{self._tuner.fn.src} {config}"
        return launch if all(map(is_plain, launch.constants)) else None


class _Graphs:
    """The kernels of all the graphs that this process has loaded."""

    def __init__(self) -> None:
        self.kernels: list[CompiledKernel] = []
        self.verified_on: str | None = None  # The type of the device.
        self._seen: dict[int, ModuleType] = {}
        self._newest: ModuleType | None = None

    def update(self) -> None:
        modules = lookup("torch._inductor.codecache", "PyCodeCache.modules")
        if not modules or modules[-1] is self._newest:
            return
        self._newest = modules[-1]
        for module in list(modules):
            if id(module) not in self._seen and hasattr(module, "call"):
                self._seen[id(module)] = module
                for kernel in _kernels_of(module):
                    self.kernels.append(kernel)
                    self.install(kernel)

    def install(self, kernel: CompiledKernel) -> None:
        kernel.install(self.verified_on == ("cpu" if isinstance(kernel, _CppKernel) else "cuda"))


def _kernels_of(module: ModuleType) -> Iterator[CompiledKernel]:
    for name, value in list(vars(module).items()):
        if is_instance(value, "torch._inductor.runtime.triton_heuristics", "CachingAutotuner"):
            yield _TritonKernel(module, name)
    # Only the module's text says which pointers are const.
    if any(name.startswith("cpp_") for name in vars(module)):
        for name, types, source in _CPP.findall(Path(str(module.__file__)).read_text()):
            yield _CppKernel(module, name, ast.literal_eval(types), source)


_graphs = _Graphs()


def compiled_kernels() -> list[CompiledKernel]:
    _graphs.update()
    return _graphs.kernels


def verify_on(device_type: str | None) -> int:
    """Verifies the kernels for that device, or none, and returns how many there are in all.

    Call it again to reach new graphs.
    """
    if _graphs.verified_on != device_type:
        _graphs.verified_on = device_type
        for kernel in _graphs.kernels:
            _graphs.install(kernel)
    if device_type is not None:
        _graphs.update()
    return len(_graphs.kernels)
