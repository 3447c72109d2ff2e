"""Verifies functions that are taken on trust: those that a user names, and those listed here."""

import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from .. import _C
from .._torch.patching import Original, Patch, Session, lookup
from .launch import Launch, is_plain

OPTED_IN: weakref.WeakValueDictionary[str, Callable[..., Any]] = weakref.WeakValueDictionary()


def hook_for(
    function: Callable[..., Any],
    name: str,
    writes: Collection[int | str] | None = None,
    has_atomics: bool = False,
    takes_objects: bool = False,
) -> Callable[..., Any]:
    """`function`, with a sample of its calls run twice. With no `writes`, it may write any tensor.

    Unless it `takes_objects`, a call that is given one is left alone, since that may have state.
    """

    def prepare(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launch | None:
        launch = Launch(
            name, function, args, kwargs, lambda key: writes is None or key in writes, _origin
        )
        launch.order = _C.SumOrder.by_data if has_atomics else _C.SumOrder.unknown
        objects = [each for each in launch.constants if not is_plain(each)]
        launch.has_objects = bool(objects)
        has_generator = any(isinstance(each, torch.Generator) for each in objects)
        return None if has_generator or (objects and not takes_objects) else launch

    return _C.verify_calls(function, name, False, prepare)


def _origin() -> dict[str, str]:
    return {"language": "python"}


def find(name: str) -> Callable[..., Any] | None:
    """The function that was opted in under this name, or is listed here, among what is imported."""
    listed = (lookup(p.module, p.path) for p in PATCHES if f"{p.module}.{p.path}" == name)
    # A job's script is `__main__`, and has another name where it is imported.
    own = name.removeprefix("__main__")
    return next(
        (f for key, f in OPTED_IN.items() if key == name or (own != name and key.endswith(own))),
        next(listed, None),
    )


def _patch(module: str, name: str, writes: Collection[int | str] | None) -> Patch:
    hook_of = functools.cache(lambda original: hook_for(original, f"{module}.{name}", writes))

    def call(_session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return hook_of(original)(*args, **kwargs)

    # Each release has only some of them.
    return Patch(
        module, name, call, "it is not verified", condition=lambda: bool(lookup(module, name))
    )


# A quantizer may reduce its amax among ranks, and is an object, so calls with one are left alone.
_TRANSFORMER_ENGINE = {
    "fused_attn_fwd": (),
    "fused_attn_bwd": (),
    "layernorm_fwd": None,  # It may be given its output.
    "layernorm_bwd": (),
    "rmsnorm_fwd": None,
    "rmsnorm_bwd": (),
}
# Each takes two factors, and then its output. Its "mega" kernels communicate, and are not here.
_DEEP_GEMM = [
    f"{groups}{types}_gemm_{layout}{suffix}"
    for types in ("bf16", "fp8", "fp8_fp4")
    for layout in ("nt", "nn", "tn", "tt")
    for groups, suffix in (
        ("", ""),
        ("m_grouped_", "_contiguous"),
        ("m_grouped_", "_masked"),
        ("k_grouped_", "_contiguous"),
    )
]

PATCHES = (
    *(_patch("transformer_engine_torch", *row) for row in _TRANSFORMER_ENGINE.items()),
    *(_patch("deep_gemm", name, (2, "d")) for name in _DEEP_GEMM),
)
