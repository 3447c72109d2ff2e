"""Keeps what was captured in each CUDA graph, and does the host's part of it at each replay."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _C
from .._capture.context import ModelCall
from .._torch.dynamo import dynamo_skip_frame, dynamo_skip_recursive
from .._torch.patching import Session

_UNKNOWN = "a CUDA graph is replayed that was captured before watching began"


@dataclass
class _Captured:
    checks: _C.WatchedGraph | None
    owners: list[weakref.ref[Any]] = field(default_factory=list)  # Those that step in it.
    calls: list[ModelCall] = field(default_factory=list)


class GraphTracker:
    """It holds a copy of each graph, for as long as the job holds the graph itself."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._graphs: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()

    def clear(self) -> None:
        self._graphs.clear()

    def abandon(self) -> object:
        """For a forked child, which must keep the result, since it cannot free a CUDA graph."""
        return list(self._graphs.values())

    @dynamo_skip_recursive
    def before_capture(self) -> None:
        """Sets up now what cannot be set up inside a capture."""
        session = self._session
        with session.recorder.errors_as_gaps:
            monitor = session.recorder.monitor if session.is_automatic else session.start()
            if monitor is not None:
                session.follow_compiled_kernels(monitor)
                monitor.flush_scans()
                monitor.make_room()

    @dynamo_skip_recursive
    def begin_capture(self, graph: Any) -> None:
        recorder = self._session.recorder
        with recorder.errors_as_gaps:
            self._session.steps.begin_graph_capture()
            self.forget(graph)
            if recorder.monitor is not None:
                checks = _C.WatchedGraph(recorder.monitor) if recorder.gpu >= 0 else None
                self._graphs[graph] = _Captured(checks)

    @dynamo_skip_recursive
    def end_capture(self, graph: Any) -> None:
        session = self._session
        with session.recorder.errors_as_gaps:
            session.recorder.flush_scans()
            captured = self._graphs.setdefault(graph, _Captured(None))
            captured.owners = session.steps.end_graph_capture()
            if session.models.capturer is not None:
                captured.calls = session.models.capturer.take_graphed_calls()

    def complete(self, graph: Any) -> None:
        """The graph has all its nodes."""
        if (checks := self._checks_of(graph)) is not None:
            checks.end_capture()

    def expose(self, graph: Any) -> None:
        """The job has asked for the graph's handle, with which it may edit what a copy has not."""
        if (checks := self._checks_of(graph)) is not None:
            checks.give_up()

    def forget(self, graph: Any) -> None:
        self._graphs.pop(graph, None)

    @dynamo_skip_frame
    def replay(self, graph: Any, original: Callable[[], Any]) -> Any:
        captured = self._before_replay(graph)
        checks = captured.checks
        result = original() if checks is None else checks.replay(graph, original)
        if (capturer := self._session.models.capturer) is not None and captured.calls:
            capturer.after_replay(captured.calls)
        self._session.steps.note_replay(captured.owners)
        return result

    @dynamo_skip_recursive
    def _before_replay(self, graph: Any) -> _Captured:
        recorder = self._session.recorder
        captured = self._graphs.get(graph) or _Captured(None)
        if captured.checks is None and recorder.gpu >= 0:
            recorder.note_gap(_UNKNOWN)
        recorder.flush_scans()
        if (capturer := self._session.models.capturer) is not None and captured.calls:
            capturer.before_replay(captured.calls)
        return captured

    def _checks_of(self, graph: Any) -> _C.WatchedGraph | None:
        return captured.checks if (captured := self._graphs.get(graph)) is not None else None
