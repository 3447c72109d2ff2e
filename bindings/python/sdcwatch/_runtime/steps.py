"""Decides when a step ends, by following the optimizers and all that stands in for them."""

import functools
import sys
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .. import _C
from .._model.discovery import ModelDiscovery
from .._model.optimizers import torch_optimizers
from .._torch.dynamo import dynamo_skip_frame, dynamo_skip_recursive
from .._torch.patching import Patches, imported
from .recorder import RankRecorder

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__
_CLOSURES = (FunctionType, MethodType, functools.partial)


class Stepped(Protocol):
    """The session, as far as its steps need it."""

    is_automatic: bool
    recorder: RankRecorder
    models: ModelDiscovery

    def start(self, optimizers: Iterable[Optimizer] = ()) -> _C.TorchMonitor | None: ...
    def before_update(self) -> None: ...
    def before_weights_change(self) -> None: ...
    def end_step(self, state_is_current: bool = True, replayed: bool = False) -> None: ...


class StepTracker:
    """A step ends when all the optimizers that stepped in the last one have stepped again.

    An *owner* is what steps: a torch optimizer, or a framework's object around some.
    """

    def __init__(self, session: Stepped, patches: Patches) -> None:
        self._session = session
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._followed: weakref.WeakSet[Any] = weakref.WeakSet()
        self._nested: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._expected: set[int] | None = None
        self._stepped: set[int] = set()
        self._depth = 0
        self._replayed = False
        self._captured: list[weakref.ref[Any]] | None = None
        self._graphs: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = (
            weakref.WeakKeyDictionary()
        )

        self._hooks = (
            register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step)),
            register_optimizer_step_post_hook(torch.compiler.disable(self._after_step)),
        )
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        sharded = imported("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler")
        patches.wrap(sharded, "scale", self._scale)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        patches.wrap(torch.nn.parallel.distributed._DDPJoinHook, "main_hook", self._shadow)

    def close(self) -> None:
        _C.expect_capture(False)
        for hook in self._hooks:
            hook.remove()

    @property
    def capturing(self) -> bool:
        return self._captured is not None

    def follow(self, owner: Any) -> None:
        inner = list(torch_optimizers(owner))
        self.known.update(inner)
        self._followed.update([owner, *inner])

    def updaters(self) -> list[Optimizer]:
        """Without those that run inside another, whose state that one may have sharded."""
        return [o for o in self.known if o in self._followed and o not in self._nested]

    def stop_comparing(self, why: str) -> None:
        for model in self._session.models:
            model.stop_comparing(why)

    @dynamo_skip_recursive
    def note_scale(self, scale: Callable[[], float | torch.Tensor | None]) -> None:
        with self._session.recorder:
            if (value := scale()) is not None and (monitor := self._session.start()):
                if isinstance(value, torch.Tensor):
                    monitor.set_loss_scale_tensor(value)
                else:
                    monitor.set_loss_scale(value)

    @dynamo_skip_recursive
    def note_padding(self, is_padded: Callable[[], bool]) -> None:
        with self._session.recorder:
            if is_padded() and (monitor := self._session.start()):
                monitor.expect_padding()

    @dynamo_skip_frame
    def run_framework_step(
        self, owner: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """For a step that may skip its optimizers, and goes on after them."""
        if self._depth == 0 and self._captured is None:
            self._session.before_update()
        self._depth += 1
        try:
            result = step(*args, **kwargs)
        finally:
            self._depth -= 1
        self._report(owner)
        return result

    def _before_step(self, _optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        """Given a closure, as by Lightning, an optimizer runs the model before it updates."""
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not isinstance(closure, _CLOSURES):  # Any other callable may be used in other ways too.
            self._session.before_weights_change()
            return None

        @dynamo_skip_frame
        def run_and_tell(*given: Any, **named: Any) -> Any:
            loss = closure(*given, **named)
            self._session.before_weights_change()
            return loss

        if len(args) > 1:
            return (args[0], run_and_tell, *args[2:]), kwargs
        return args, kwargs | {"closure": run_and_tell}

    def _after_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        # One that runs inside another's step is that one's business. Counting in hooks would go
        # wrong for good once a step had raised.
        frame: Any = sys._getframe()
        running = []
        while frame := frame.f_back:
            if frame.f_code is _STEP_CODE:
                running.append(frame)
        if len(running) <= 1:
            self._report(optimizer)
        elif optimizer not in self._nested and running[-1].f_locals.get("self") is not optimizer:
            self._nested.add(optimizer)

    @dynamo_skip_recursive
    def _report(self, owner: Any) -> None:
        if self._depth != 0:
            return
        with self._session.recorder:
            if isinstance(owner, Optimizer):  # Accelerate's is one, around the one that steps.
                owner = next(torch_optimizers(owner), owner)
            if self._captured is not None:
                self._captured.append(weakref.ref(owner))
                return
            self._session.start(torch_optimizers(owner))
            for optimizer in torch_optimizers(owner):
                self._session.models.note_update(optimizer)
            if self._follows(owner):
                self._count(owner)

    def _follows(self, owner: Any) -> bool:
        if owner not in self._followed:
            # The first may hold master copies of the model's weights, and none of those themselves.
            is_first = self._session.is_automatic and self._expected is None
            if (
                is_first
                or not isinstance(owner, Optimizer)
                or self._session.models.train_with(owner)
            ):
                self.follow(owner)
        return owner in self._followed

    def _count(self, owner: Any) -> None:
        if self._expected is None:
            others = [
                o for o in self.known if isinstance(owner, Optimizer) and o not in self._nested
            ]
            trains = self._session.models.train_with
            self._expected = {id(o) for o in others if o in self._followed or trains(o)}
        if id(owner) in self._stepped:  # Some have sat this step out, and the next one is over too.
            self._end(state_is_current=False)
        self._stepped.add(id(owner))
        if self._stepped >= self._expected:
            self._end(state_is_current=True)

    def _end(self, state_is_current: bool) -> None:
        self._expected, self._stepped = self._stepped, set()
        replayed, self._replayed = self._replayed, False
        self._session.end_step(state_is_current, replayed)

    @dynamo_skip_recursive
    def _note_scaler(self, scaler: Any) -> None:
        self.note_scale(lambda: getattr(scaler, "_scale", None))  # `get_scale` waits for the GPU.

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        self._note_scaler(scaler)
        return scaled

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._note_scaler(scaler)  # A compiled call of `scale` passes sdcwatch by.
        optimizer = args[0] if args else kwargs.get("optimizer")
        return self.run_framework_step(optimizer, original, scaler, *args, **kwargs)

    def _capture_begin(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._session.recorder.flush_scans()
        result = original(*args, **kwargs)
        self._captured = []
        _C.expect_capture(True)
        return result

    def _capture_end(self, original: Callable[..., Any], graph: Any, /, *args: Any) -> Any:
        self._session.recorder.flush_scans()
        _C.expect_capture(False)
        self._graphs[graph], self._captured = self._captured or [], None
        return original(graph, *args)

    def _replay(self, original: Callable[..., Any], graph: Any, /) -> Any:
        """A captured optimizer steps when its graph is replayed, and the step ends outside that."""
        self._session.recorder.flush_scans()
        result = original(graph)
        self._replayed = True
        for reference in self._graphs.get(graph, ()):
            if (owner := reference()) is not None:
                self._report(owner)
        return result

    def _shadow(self, original: Callable[..., Any], hook: Any, /) -> Any:
        """Under `Join`, a rank that is out of data answers the others' collectives for a step."""
        result = original(hook)
        if hook.ddp.require_forward_param_sync:
            with self._session.recorder:
                if any(any(optimizer.state.values()) for optimizer in self.known):
                    self.stop_comparing("this rank's optimizer sat out steps under Join")
                self._session.end_step(state_is_current=False)
        return result
