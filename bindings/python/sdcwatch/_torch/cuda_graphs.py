"""Follows the capture and the replay of CUDA graphs.

Replays go through torch's public hooks where it has them. Its hooks for captures do not serve:
they run after a capture has begun and after it has ended, but queued scans must be launched just
before each of those moments, or they would land on the wrong side of the graph's edge.
"""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .patching import Original, Patch, Session


def _lacks_replay_hooks() -> bool:
    """Torch 2.16 has them, and 2.11 does not."""
    names = ("register_graph_replay_start_hook", "register_graph_replay_end_hook")
    return not all(hasattr(torch.cuda.graphs, name) for name in names)


def register_hooks(session: Session) -> list[RemovableHandle]:
    if _lacks_replay_hooks():
        return []
    return [
        torch.cuda.graphs.register_graph_replay_start_hook(session.steps.before_graph_replay),
        torch.cuda.graphs.register_graph_replay_end_hook(session.steps.after_graph_replay),
    ]


def _capture_begin(session: Session, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    session.recorder.flush_scans()
    result = original(*args, **kwargs)
    session.steps.begin_graph_capture()
    return result


def _capture_end(
    session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any
) -> Any:
    session.recorder.flush_scans()
    session.steps.end_graph_capture(graph)
    return original(graph, *args, **kwargs)


def _replay(session: Session, original: Original, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    session.steps.before_graph_replay(graph)
    result = original(graph, *args, **kwargs)
    session.steps.after_graph_replay(graph)
    return result


_UNCOUNTED = "steps that a CUDA graph replays are not counted"
PATCHES = (
    Patch(
        "torch.cuda",
        "CUDAGraph.capture_begin",
        _capture_begin,
        _UNCOUNTED,
        needs=("CUDAGraph.capture_end",),
    ),
    Patch("torch.cuda", "CUDAGraph.capture_end", _capture_end, _UNCOUNTED),
    Patch("torch.cuda", "CUDAGraph.replay", _replay, _UNCOUNTED, condition=_lacks_replay_hooks),
)
