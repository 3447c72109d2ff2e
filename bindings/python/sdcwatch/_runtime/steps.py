"""Decides when a training step ends, from the steps of the job's optimizers."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim import Optimizer

from .. import _C
from .._model.optimizers import begin_update, is_being_primed, steps_taken, torch_optimizers
from .._torch.dynamo import dynamo_skip_frame, dynamo_skip_recursive
from .._torch.patching import Session


class StepTracker:
    """Ends the session's step once all the owners that stepped in the last one have stepped again.

    An *owner* is an object that steps: a torch optimizer, or a framework's object around some.
    """

    def __init__(self, session: Session) -> None:
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # All that the job has shown.
        self.nested: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Another optimizer steps them.
        self.primed: weakref.WeakSet[Optimizer] = weakref.WeakSet()  # Stepped to make their state.
        self._session = session
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()  # The owners whose steps count.
        self._expected: set[int] | None = None  # The ids of the owners that stepped last time.
        self._stepped: set[int] = set()
        self._framework_depth = 0  # Above 0, an optimizer's step does not count.
        self._has_replayed_graph = False
        # The owners that have stepped in the CUDA graph that is being captured.
        self._in_capture: list[weakref.ref[Any]] | None = None

    @property
    def is_capturing_graph(self) -> bool:
        return self._in_capture is not None

    def follow(self, owner: Any) -> None:
        inner = list(torch_optimizers(owner))
        self.known.update(inner)
        self._followed.update([owner, *inner])

    def taken_by(self, optimizer: Optimizer) -> int:
        """The count of steps that a checkpoint has put in an optimizer."""
        count = steps_taken(optimizer)
        return 0 if count == 1 and optimizer in self.primed else count

    def outermost_optimizers(self) -> list[Optimizer]:
        """The followed ones, without the nested, whose state the outer one may have sharded."""
        return [o for o in self.known if o in self._followed and o not in self.nested]

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """The context for a step that trains nothing."""
        self._framework_depth += 1
        try:
            yield
        finally:
            self._framework_depth -= 1

    @dynamo_skip_frame
    def run_framework_step(
        self, owner: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls a framework's `step`, and counts it in place of the optimizers inside it.

        Such a step may skip its optimizers, and may go on changing the weights after them.
        """
        if self._framework_depth == 0 and self._in_capture is None:
            self._session.before_framework_step()
        self._framework_depth += 1
        try:
            result = step(*args, **kwargs)
        finally:
            self._framework_depth -= 1
        self.note_stepped(owner)
        return result

    @dynamo_skip_recursive
    def note_stepped(self, owner: Any) -> None:
        if self._framework_depth != 0:
            return
        with self._session.recorder.errors_as_gaps:
            if isinstance(owner, Optimizer):  # Accelerate's wrapper is an Optimizer itself.
                owner = next(torch_optimizers(owner), owner)
                if is_being_primed():
                    self.primed.add(owner)
                    return
            if self._in_capture is not None:
                self._in_capture.append(weakref.ref(owner))
                return
            self._session.start(torch_optimizers(owner))
            for optimizer in torch_optimizers(owner):
                self._session.models.note_update(optimizer)
            if owner not in self._followed and self._should_follow(owner):
                self.follow(owner)
            if owner in self._followed:
                self._count(owner)

    def begin_graph_capture(self) -> None:
        self._in_capture = []
        _C.expect_capture(True)

    def end_graph_capture(self) -> list[weakref.ref[Any]]:
        """Returns the owners that have stepped in it."""
        _C.expect_capture(False)
        owners, self._in_capture = self._in_capture or [], None
        return owners

    @dynamo_skip_recursive
    def note_replay(self, owners: list[weakref.ref[Any]]) -> None:
        """An optimizer that was captured in a graph steps whenever the graph is replayed."""
        self._has_replayed_graph = True
        for reference in owners:
            if (owner := reference()) is not None:
                with self._session.recorder.errors_as_gaps:
                    for optimizer in torch_optimizers(owner):
                        begin_update(optimizer)
                        _C.end_update()
                self.note_stepped(owner)

    def _should_follow(self, owner: Any) -> bool:
        # The job's first optimizer may hold only master copies, and none of the model's weights.
        is_first = self._session.is_automatic and self._expected is None
        is_framework = not isinstance(owner, Optimizer)
        return is_first or is_framework or self._session.models.is_trained_by(owner)

    def _count(self, owner: Any) -> None:
        if self._expected is None:  # The first step waits for every optimizer of the models.
            others = set(self.known) - set(self.nested) if isinstance(owner, Optimizer) else ()
            trains = self._session.models.is_trained_by
            self._expected = {id(o) for o in others if o in self._followed or trains(o)}
        # An owner that steps twice shows that the others have sat a step out. The weights now hold
        # the next step's update, so they are not recorded for the one that ends here.
        if id(owner) in self._stepped:
            self._end(state_is_current=False)
        self._stepped.add(id(owner))
        if self._stepped >= self._expected:
            self._end(state_is_current=True)

    def _end(self, state_is_current: bool) -> None:
        self._expected, self._stepped = self._stepped, set()
        replayed_graph, self._has_replayed_graph = self._has_replayed_graph, False
        self._session.end_step(state_is_current, replayed_graph)
