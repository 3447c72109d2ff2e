"""Makes one rank's device compute wrongly, inside a backend's kernel, where no hook can see why."""

import ctypes
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.


def flip_last_bit(values: Tensor) -> None:
    """Of the first element, in the host's memory. As with a real fault, torch runs no op."""
    assert values.is_cpu
    ctypes.c_uint8.from_address(values.data_ptr()).value ^= 1


def after_kernel(op: str, device: torch.device, strike: Callable[..., None]) -> None:
    """Calls `strike(result, *arguments)` at the end of each run of an op, such as "aten::mm"."""
    backend = device.type.upper()
    kernel = torch.library.get_kernel(op, backend)

    def defective(keys: Any, *arguments: Any, **keywords: Any) -> Any:
        result = kernel.call_boxed(keys, *arguments, **keywords)
        strike(result, *arguments)
        return result

    namespace, name = op.split("::")
    libraries.append(torch.library.Library(namespace, "IMPL"))
    libraries[-1].impl(name, defective, backend, with_keyset=True, allow_override=True)
