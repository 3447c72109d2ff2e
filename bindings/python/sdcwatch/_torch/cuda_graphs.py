"""Follows the capture and the replay of CUDA graphs.

Torch's own hooks do not serve. Those for captures run after a capture has begun and after it has
ended, but queued scans must be launched just before each of those moments, or they would land on
the wrong side of the graph's edge. And a replay may have to launch another executable graph.
"""

import functools
import sys
from typing import Any

from .patching import Original, Patch, Session, lookup


def _ends_in_two_parts() -> bool:
    """Torch 2.16 does, and may add to the graph between them. Torch 2.11 does not."""
    return lookup("torch.cuda", "CUDAGraph.capture_end_post") is not None


def _capture_begin(
    session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any
) -> Any:
    session.graphs.before_capture()
    result = original(graph, *args, **kwargs)
    session.graphs.begin_capture(graph)
    return result


def _capture_end(
    session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any
) -> Any:
    session.graphs.end_capture(graph)
    if not _ends_in_two_parts():
        session.graphs.complete(graph)
    return original(graph, *args, **kwargs)


def _capture_end_post(
    session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any
) -> Any:
    session.graphs.complete(graph)
    return original(graph, *args, **kwargs)


def _replay(session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    return session.graphs.replay(graph, functools.partial(original, graph, *args, **kwargs))


def _reset(session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    session.graphs.forget(graph)
    return original(graph, *args, **kwargs)


def _expose(session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch itself asks for the handles only to read them, as for a profile's annotations."""
    if not sys._getframe(2).f_globals.get("__name__", "").startswith("torch."):
        session.graphs.expose(graph)
    return original(graph, *args, **kwargs)


_UNSEEN = "what a CUDA graph replays is neither counted nor verified"
_OTHERS = {
    "capture_end": _capture_end,
    "replay": _replay,
    "reset": _reset,
    "raw_cuda_graph": _expose,
    "raw_cuda_graph_exec": _expose,
}
PATCHES = (
    Patch(
        "torch.cuda",
        "CUDAGraph.capture_begin",
        _capture_begin,
        _UNSEEN,
        needs=tuple(f"CUDAGraph.{name}" for name in _OTHERS),
    ),
    *(Patch("torch.cuda", f"CUDAGraph.{name}", call, _UNSEEN) for name, call in _OTHERS.items()),
    Patch(
        "torch.cuda",
        "CUDAGraph.capture_end_post",
        _capture_end_post,
        _UNSEEN,
        condition=_ends_in_two_parts,
    ),
)
