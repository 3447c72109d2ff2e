"""`scan`, and what the compiler needs to trace `torch.ops.sdcwatch.scan`."""

from collections.abc import Iterable
from typing import Any, overload

import torch
from torch import Tensor

from .. import _C
from .._C import Summary
from .._frameworks.dtensor import is_dtensor
from .._torch.internals import wait_for

_REALS = 3  # The norm, the largest magnitude and the kurtosis.
_COUNTS = 5 + 32  # The count, the digest, the NaNs, Infs and zeros, and the histogram.


@overload
def scan(tensors: Tensor) -> Summary: ...
@overload
def scan(tensors: Iterable[Tensor]) -> list[Summary]: ...
def scan(tensors: Tensor | Iterable[Tensor]) -> Summary | list[Summary]:
    """Summarises a tensor, or each of several, in one pass on its own device.

    The digest follows the logical order of the elements, so it does not depend on strides, layout
    or device. It waits for the result; `torch.ops.sdcwatch.scan` does not. A DTensor is gathered,
    so all its ranks must call this. To scan one rank's shard, pass `to_local()`.
    """
    if isinstance(tensors, Tensor):
        return _C.scan([tensors if type(tensors) is Tensor else _whole(tensors)])[0]
    if not isinstance(tensors, Iterable) or hasattr(tensors, "__array__"):
        raise TypeError(
            f"scan takes a tensor or a list of them, but got a {type(tensors).__name__}"
        )
    given = list(tensors)
    summaries: dict[int, Summary] = {}
    by_device: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(given):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"scan takes tensors, but item {index} is a {type(tensor).__name__}")
        if type(tensor) in (Tensor, torch.nn.Parameter):
            by_device.setdefault(tensor.device, []).append(index)
        else:
            summaries[index] = scan(tensor)  # One at a time, since each may be gathered.
    for indices in by_device.values():
        summaries.update(zip(indices, _C.scan([given[i] for i in indices]), strict=True))
    return [summaries[index] for index in range(len(given))]


def _whole(tensor: Any) -> Tensor:
    """Gathers a DTensor, and waits for a collective that is still writing the tensor."""
    whole: Tensor = wait_for(tensor.detach().full_tensor() if is_dtensor(tensor) else tensor)
    return whole


def _empty_results(like: Tensor, *rows: int) -> tuple[Tensor, Tensor]:
    return (
        torch.empty(*rows, _REALS, dtype=torch.float64, device=like.device),
        torch.empty(*rows, _COUNTS, dtype=torch.int64, device=like.device),
    )


torch.library.register_fake("sdcwatch::scan", _empty_results)
torch.library.register_fake("sdcwatch::scan.list", lambda ts: _empty_results(ts[0], len(ts)))
