"""`sdcwatch.verify`, which opts a kernel in. docs/verify.md is the manual."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils._pytree import tree_leaves

from .. import _C
from .._kernels.functions import OPTED_IN, hook_for
from .._torch.dynamo import dynamo_skip_frame
from .._torch.internals import overloads_of

_Kernel = TypeVar("_Kernel", bound=Callable[..., Any])


@overload
def verify(
    kernel: _Kernel, /, *, writes: Iterable[int | str] | None = None, atomics: bool = False
) -> _Kernel: ...
@overload
def verify(
    *, writes: Iterable[int | str] | None = None, atomics: bool = False
) -> Callable[[_Kernel], _Kernel]: ...
def verify(
    kernel: Any = None, /, *, writes: Iterable[int | str] | None = None, atomics: bool = False
) -> Any:
    """Lets sdcwatch run a sample of a kernel's calls twice, and returns what to call in its place.

    The kernel must not communicate, and must touch no state but its tensors and torch's default
    generator. It is an op of `torch.library`, or any function. `writes` has the positions or names
    of the arguments that a function writes; without it, a check copies all of them. `atomics` says
    that the data decide the order of its sums. Raises `ConfigError` for a bad argument.
    """
    if kernel is None:
        return functools.partial(verify, writes=writes, atomics=atomics)
    if (overloads := overloads_of(kernel)) is not None:
        if writes is not None:
            raise _C.ConfigError("an op's schema says what it writes, so it takes no writes")
        _opt_in(overloads, atomics)
        return kernel
    if not callable(kernel) or isinstance(kernel, type | torch.nn.Module):
        raise _C.ConfigError(f"verify takes an op or a function, but got {kernel!r}")
    written = None if writes is None else _by_position_and_name(kernel, writes)
    parts = getattr(kernel, "__module__", None), getattr(kernel, "__name__", type(kernel).__name__)
    name = ".".join(filter(None, parts))
    hook = hook_for(kernel, name, written, atomics, takes_objects=True)

    @functools.wraps(kernel)
    @dynamo_skip_frame
    def verified(*args: Any, **kwargs: Any) -> Any:
        # If autograd records the call, it is made of torch's ops, and those are verified anyway.
        if is_compiling() or (torch.is_grad_enabled() and _needs_grad((args, kwargs))):
            return kernel(*args, **kwargs)
        return hook(*args, **kwargs)

    OPTED_IN[name] = verified
    return verified


def _needs_grad(arguments: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in tree_leaves(arguments))


def _opt_in(overloads: list[tuple[str, str]], has_atomics: bool) -> None:
    name = overloads[0][0]
    if name.startswith("aten::") or _C.is_disabled():
        return
    if "c10d" in name or name.startswith(("symm_mem::", "_dtensor::")):
        raise _C.ConfigError(f"{name} communicates, and so cannot be run twice")
    hooked = [_C.verify_op(*each, has_atomics) for each in overloads]
    if not any(hooked):
        raise _C.ConfigError(
            f"{name} has no kernel of its own that computes tensors; register that first"
        )


def _by_position_and_name(kernel: Any, writes: Iterable[int | str]) -> set[int | str]:
    """A caller may pass an argument either way."""
    given: set[int | str] = {writes} if isinstance(writes, int | str) else set(writes)
    if bad := [
        key for key in given if not isinstance(key, str) and (type(key) is not int or key < 0)
    ]:
        raise _C.ConfigError(f"writes has names, or positions from 0 up, but got {bad[0]!r}")
    try:
        parameters = list(inspect.signature(kernel).parameters.values())
    except ValueError:
        parameters = []
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if not named and (names := [key for key in given if isinstance(key, str)]):
        raise _C.ConfigError(f"the function has no signature, so give {names[0]!r} by position")
    for key in list(given):
        places = [(i, p.name) for i, p in enumerate(named) if key in (i, p.name)]
        if not places and named and len(named) == len(parameters):
            raise _C.ConfigError(f"the function has no argument {key!r}")
        given.update(*places)
    return given
