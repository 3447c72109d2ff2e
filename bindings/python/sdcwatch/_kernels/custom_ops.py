"""Lets the census see ops that are written in Python. See Note [The census], in census.hpp.

Torch 2.16 calls those without entering its C++ dispatcher, where the census listens. So that
short cut is closed for the one step.
"""

from typing import Any

from .._torch.patching import lookup

_diverted: list[Any] = []


def show_to_census(is_under_way: bool) -> None:
    while _diverted:
        _diverted.pop()._enable_pyobj_dispatch(True)
    if not is_under_way:
        return
    for definition in list((lookup("torch._library.custom_ops", "OPDEFS") or {}).values()):
        if getattr(op := definition._opoverload, "_pyobj_dispatcher", None) is not None:
            op._enable_pyobj_dispatch(False)
            _diverted.append(op)
