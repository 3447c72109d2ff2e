"""Takes the digest of every result of every operation in a run."""

import bisect
import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C
from .._capture.values import dtype_name, memory_span, tensors_in
from .._torch.dynamo import dynamo_skip_recursive
from .._torch.internals import set_deterministic

# These ops return uninitialised memory, which the tracer zeroes so that runs agree.
_EMPTY = (
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
)
# Only the first result of these ops counts. The others have padding that is never written.
_PADDED = (
    "_scaled_dot_product_",
    "_flash_attention",
    "_efficient_attention",
    "cudnn_",
    "_cudnn_",
    "mkldnn_rnn_layer",
)
_NUMBERS = (bool, int, float, complex, str, torch.dtype)


class TraceEntry(NamedTuple):
    """One result of one operation."""

    name: str
    module: str
    phase: str
    call: int
    shape: str
    sort: str  # As `TracedOp::Sort` in traces.hpp.


@dataclass
class KeptEntry:
    """An entry's tensors, as the operation took and gave them."""

    index: int
    result: Tensor
    operation: Any = None  # None for what is no torch operation.
    arguments: Any = None


def _hash(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Tracer(TorchDispatchMode):
    """Traces one run. It keeps the tensors of the first entry whose digest is not the `expected`
    one, or whose index is `wanted`. `names` has the names of modules and weights, by id."""

    def __init__(self, names: Mapping[int, str], expected: list[int], wanted: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.entries: list[TraceEntry] = []
        self.results: list[int] = []
        # For each entry, a hash of the operands that the run did not compute. Two runs' results
        # show a fault only if these agree.
        self.operands: list[int] = []
        self.kept: KeptEntry | None = None
        self.call = 0
        self.phase = "forward"
        self.modules: list[str] = []
        self._names = names
        self._expected = expected
        self._wanted = wanted
        self._paused = False
        self._computed: set[StorageWeakRef] = set()
        self._unwritten: set[StorageWeakRef] = set()  # Allocated, and written by no torch op.
        # Sequence numbers of autograd's nodes, each with the module that made those from it on.
        self._nodes: list[tuple[int, str]] = []

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        hooks = nn.modules.module
        with (
            hooks.register_module_forward_pre_hook(self._enter),
            hooks.register_module_forward_hook(self._leave, always_call=True),
            torch.autograd.set_multithreading_enabled(False),
            self,
        ):
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = was

    def add_result(self, name: str, module: str, tensor: Tensor) -> None:
        """Adds an entry for a tensor that kernels outside torch may have computed."""
        with self.paused():
            self._add(name, module, "opaque", _C.local_part(tensor), 0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Torch's way of hiding a mode imports the compiler, which takes over a second."""
        return False

    @dynamo_skip_recursive
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None:
            return func(*args, **kwargs)  # DTensor works out shapes that way.
        if any(kind is not Tensor and kind is not nn.Parameter for kind in types):
            return NotImplemented  # A subclass comes back with its local operations.
        name = func._schema.name.partition("::")[2]
        if self._paused or (func.is_view and name != "lift_fresh") or name == "wait_tensor":
            return func(*args, **kwargs)
        if name in _EMPTY:
            return self._fill(func(*args, **kwargs))
        if "c10d" in func.namespace:
            return self._communicate(func, args, kwargs)

        written = list(_written(func, args, kwargs))
        given = [
            t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and _C.is_readable(t)
        ]
        numbers = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, _NUMBERS)]
        foreign = [_C.digest(t) for t in given if _storage(t) not in self._computed]
        is_opaque = any(
            _storage(t) in self._unwritten and all(t is not w for w in written) for t in given
        )
        before = (args, kwargs)
        if written and self.kept is None and (self._expected or self._wanted is not None):
            before = tree_map_only(Tensor, torch.clone, before)

        result, is_exact = _run_deterministically(func, args, kwargs)

        results = list({id(t): t for t in (*written, *tensors_in(result))}.values())
        self._computed.update(map(_storage, filter(_C.is_readable, results)))
        if name.startswith(_PADDED) and "backward" not in name:
            results = results[:1]
        sort = "inexact" if not is_exact else "opaque" if is_opaque else "exact"
        operands = _hash(numbers, foreign)
        for tensor in filter(_C.is_readable, results):
            self._unwritten.discard(_storage(tensor))
            self._add(func.name(), self._module(), sort, tensor, operands, (func, before))
        return result

    def _fill(self, tensor: Tensor) -> Tensor:
        if _C.is_readable(tensor):
            tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
            self._computed.add(_storage(tensor))
            self._unwritten.add(_storage(tensor))
        return tensor

    def _communicate(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs a collective, waits for it, and adds entries for what it has received."""
        result = func(*args, **kwargs)
        if func.namespace == "c10d":
            received = args[0]
            work = result[-1] if isinstance(result, tuple) else result
            if work is not None and (work := torch.distributed.Work.unbox(work)) is not None:
                work.wait()
        elif func._schema.name.endswith("_wrap_tensor_autograd"):
            return result
        else:
            received = result
            for tensor in filter(_C.is_readable, tensors_in(result)):
                torch.ops._c10d_functional.wait_tensor(tensor)
        for tensor in filter(_C.is_readable, tensors_in(received)):
            self._computed.add(_storage(tensor))
            self._unwritten.discard(_storage(tensor))
            self._add(func.name(), self._module(), "collective", tensor, 0)
        return result

    def _add(
        self, name: str, module: str, sort: str, tensor: Tensor, operands: int, call: Any = ()
    ) -> None:
        if tensor.numel() == 0 or not _C.is_readable(tensor):
            return
        sizes = "x".join(map(str, tensor.shape)) or "1"
        shape = f"{sizes} {dtype_name(tensor.dtype)}"
        index, digest = len(self.entries), _C.digest(tensor)
        self.entries.append(TraceEntry(name, module, self.phase, self.call, shape, sort))
        self.results.append(digest)
        self.operands.append(_hash(name, module, shape, operands))
        differs = index < len(self._expected) and self._expected[index] != digest
        if self.kept is None and (differs or index == self._wanted):
            self.kept = KeptEntry(index, tensor.detach().to("cpu", copy=True).contiguous())
            if call:
                self.kept.operation = call[0]
                self.kept.arguments = tree_map_only(Tensor, _copy_with_strides, call[1])

    def _module(self) -> str:
        """The running module, or in the backward pass, the one that made the running node."""
        node: Any = torch._C._current_autograd_node()
        if self.modules or node is None:
            return self.modules[-1] if self.modules else ""
        if hasattr(node, "variable"):
            return self._names.get(id(node.variable), "").rpartition(".")[0]
        after = bisect.bisect_right(self._nodes, node._sequence_nr(), key=lambda mark: mark[0])
        return self._nodes[after - 1][1] if after else ""

    def _mark(self) -> None:
        self._nodes.append((torch.autograd._get_sequence_nr(), "".join(self.modules[-1:])))

    def _enter(self, module: nn.Module, _args: Any) -> None:
        self.modules.append(self._names.get(id(module), "".join(self.modules[-1:])))
        self._mark()

    def _leave(self, _module: nn.Module, _args: Any, output: Any) -> None:
        name = self.modules.pop()
        self._mark()
        for tensor in map(_C.local_part, tensors_in(output)):
            if _C.is_readable(tensor) and _storage(tensor) in self._unwritten:
                self._unwritten.discard(_storage(tensor))
                self.add_result("output", name, tensor)


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _copy_with_strides(tensor: Tensor) -> Tensor:
    if not _C.is_readable(tensor) or tensor.is_contiguous():
        return tensor.detach().clone()
    return memory_span(tensor.detach()).clone().as_strided(tensor.shape, tensor.stride())


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Tensor]:
    for index, declared in enumerate(func._schema.arguments if func._schema.is_mutable else ()):
        if declared.alias_info is not None and declared.alias_info.is_write:
            yield from tensors_in(args[index] if index < len(args) else kwargs.get(declared.name))


def _run_deterministically(func: Any, args: Any, kwargs: Any) -> tuple[Any, bool]:
    """Runs the op, deterministically if it can, and returns the result and whether it could.

    The setting is on only around the kernel: higher up, it would choose other ops than the job's.
    """
    was = torch.are_deterministic_algorithms_enabled()
    set_deterministic(True, warn_only=False)
    try:
        return func(*args, **kwargs), True
    except RuntimeError as error:
        if "deterministic" not in str(error).lower():
            raise
        set_deterministic(False, warn_only=False)
        # cuBLAS needs that variable only with several streams.
        return func(*args, **kwargs), "CUBLAS_WORKSPACE_CONFIG" in str(error)
    finally:
        set_deterministic(was, warn_only=True)
