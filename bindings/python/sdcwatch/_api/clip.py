"""Gradient clipping that takes its norm from a scan."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._frameworks.dtensor import is_dtensor
from .._runtime.session import Session


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, with the L2 norm taken from a scan.

    Under DDP, the same pass records the reduced gradients as replicas. The norm is summed in
    float64, so its last bits may differ from torch's, but not between watched and unwatched runs.
    It is returned as a plain tensor, of float32 or wider.
    """
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    trained = [p for p in given if p.grad is not None]
    if float(norm_type) != 2 or not trained:
        return torch.nn.utils.clip_grad_norm_(
            trained, max_norm, norm_type, error_if_nonfinite, foreach
        )

    by_placement: dict[tuple[Any, ...], list[Tensor]] = {}
    for parameter in trained:
        by_placement.setdefault(_placement_of(parameter.grad), []).append(parameter)
    squares = [_sum_of_squares(alike) for alike in by_placement.values()]
    norm = torch.stack([square.to(squares[0].device) for square in squares]).sum().sqrt()
    if all(p.dtype not in (torch.float64, torch.complex128) for p in trained):
        norm = norm.float()
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' norm is {norm.item()}, so they cannot be clipped")
    for alike in by_placement.values():  # Torch's fused kernels take no mix of DTensors and others.
        torch.nn.utils.clip_grads_with_norm_(alike, max_norm, norm, foreach)
    return norm


def _placement_of(gradient: Any) -> tuple[Any, ...]:
    if is_dtensor(gradient):
        return gradient.device_mesh, gradient.placements
    return (gradient.device,)


def _sum_of_squares(parameters: list[Any]) -> Tensor:
    gradients = [parameter.grad for parameter in parameters]
    if not is_dtensor(gradients[0]):
        models = Session.current.models if Session.current is not None else ()
        recorded = next(filter(None, (model.record_reduced(parameters) for model in models)), None)
        return _add_up(*(recorded or _C.scan_moments(gradients)))

    from torch.distributed.tensor import DTensor, Partial, Replicate

    mesh = gradients[0].device_mesh
    whole = [Replicate() if p.is_partial() else p for p in gradients[0].placements]
    shards = [
        g.redistribute(mesh, whole).to_local() + 0 if whole != list(g.placements) else g.to_local()
        for g in gradients
    ]
    summed = [p if p.is_replicate() else Partial() for p in whole]
    return DTensor.from_local(_add_up(*_C.scan_moments(shards)), mesh, summed).full_tensor()


def _add_up(reals: Tensor, counts: Tensor) -> Tensor:
    """The sum of squares from scans, whose norms leave out NaNs and Infs but count them."""
    nans, infs = counts[:, 2].any(), counts[:, 3].any()
    return torch.where(nans, math.nan, torch.where(infs, math.inf, reals[:, 0].square().sum()))
