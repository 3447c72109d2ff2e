"""One call of a kernel, taken apart so that the extension can repeat it on other tensors."""

import enum
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from .. import _C

_PLAIN = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device, torch.Size)
_HOLE = torch.empty(0, device="cpu")


def is_plain(value: object) -> bool:
    """Whether an argument can hold neither a tensor nor any state. pybind's enums are no `Enum`."""
    return isinstance(value, _PLAIN) or hasattr(type(value), "__members__")


class Launch:
    """What `PythonCall`, in python_call.hpp, reads and calls.

    `writes` is asked about each argument, by its position or keyword. `origin()` tells a replay
    where the kernel comes from.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        writes: Callable[[int | str], bool],
        origin: Callable[[], Mapping[str, Any]],
    ) -> None:
        self.name = name
        self.order = _C.SumOrder.unknown
        self.is_generated = False  # Then it keeps within its views, and writes what it says.
        self.has_objects = False  # Some of its other arguments may have state.
        self.has_independent_blocks = False  # As in `OpCall`.
        self.variant = ""  # What tells this kernel from others of its name.
        self._function = function
        self._origin = origin
        self._leaves, self._tree = tree_flatten((tuple(args), dict(kwargs)))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.constants = [leaf for leaf in self._leaves if not isinstance(leaf, Tensor)]
        keyed: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        self.is_written = [
            writes(key)
            for key, value in keyed
            for leaf in tree_leaves(value)
            if isinstance(leaf, Tensor)
        ]
        # A float changes the result, but seldom the kernel.
        self.identity = repr([leaf for leaf in self.constants if isinstance(leaf, float)])
        self.setting = repr([_text_of(c) for c in self.constants if not isinstance(c, float)])

    def finish(self, result: Any) -> list[Tensor] | None:
        """The tensors that the job's own run has returned, or None if it must not be repeated."""
        return _tensors_in(result)

    def run(self, tensors: list[Tensor]) -> list[Tensor] | None:
        """None for lack of memory."""
        args, kwargs = self._with(tensors)
        try:
            return _tensors_in(self._function(*args, **kwargs))
        except torch.OutOfMemoryError:
            return None

    def let_go(self) -> bool:
        """Drops the tensors, whose memory the job must be free to reuse. False if the
        call cannot be made later, since it has an object that may change."""
        self._leaves = [_HOLE if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        self.tensors = [_HOLE] * len(self.tensors)
        return not self.has_objects

    def as_json(self) -> str:
        """The call, for the file of its operands. docs/verify.md has the format."""
        places = [_Place(index) for index in range(len(self.tensors))]
        args, kwargs = map(_as_json, self._with(places))
        return json.dumps({**self._origin(), "args": args, "kwargs": kwargs})

    def _with(self, tensors: Sequence[Any]) -> Any:
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        return tree_unflatten(leaves, self._tree)


class _Place:
    def __init__(self, index: int) -> None:
        self.index = index


def _as_json(value: object) -> object:
    if isinstance(value, _Place):
        return {"tensor": value.index}
    if isinstance(value, list | tuple):
        return [_as_json(member) for member in value]
    if isinstance(value, dict):
        return {"dict": {str(key): _as_json(member) for key, member in value.items()}}
    if isinstance(value, float):
        return {"float": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    return (
        value if value is None or type(value) in (bool, int, str) else {"object": _text_of(value)}
    )


def _text_of(value: object) -> str:
    """The same on every rank, which an object's address is not."""
    if isinstance(value, torch.device):
        return value.type
    return repr(value) if is_plain(value) else type(value).__name__


def has_indices(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel may store at places that it loads, where equal indices make a race."""
    return any(tensor.dtype in (torch.int16, torch.int32, torch.int64) for tensor in tensors)


def _tensors_in(result: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
