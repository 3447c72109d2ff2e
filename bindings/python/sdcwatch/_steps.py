"""Decides when a step ends, by following the optimizers and all that stands in for them."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ._imported import Patches, imported
from ._optimizers import torch_optimizers

if TYPE_CHECKING:
    from ._session import Session

_STEP_CODE = Optimizer.profile_hook_step(lambda: None).__code__


class Steps:
    """A step ends when all the optimizers that stepped in the last one have stepped again."""

    def __init__(self, session: "Session", patches: Patches) -> None:
        self._session = session
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._followed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._expected: set[int] | None = None
        self._stepped: set[int] = set()
        self._depth = 0
        self._captured: list[weakref.ref[Any]] | None = None
        self._graphs: weakref.WeakKeyDictionary[Any, list[weakref.ref[Any]]] = (
            weakref.WeakKeyDictionary()
        )

        self._hook = register_optimizer_step_post_hook(torch.compiler.disable(self._after_step))
        patches.wrap(torch.amp.GradScaler, "scale", self._scale)
        patches.wrap(torch.amp.GradScaler, "step", self._scaler_step)
        sharded = imported("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler")
        patches.wrap(sharded, "scale", self._scale)
        patches.wrap(torch.cuda.CUDAGraph, "capture_begin", self._capture_begin)
        patches.wrap(torch.cuda.CUDAGraph, "capture_end", self._capture_end)
        patches.wrap(torch.cuda.CUDAGraph, "replay", self._replay)
        patches.wrap(torch.nn.parallel.distributed._DDPJoinHook, "main_hook", self._shadow)

    def close(self) -> None:
        self._hook.remove()

    @property
    def capturing(self) -> bool:
        return self._captured is not None

    def follow(self, optimizer: Any) -> None:
        for inner in torch_optimizers(optimizer):
            self.optimizers.add(inner)
            self._followed[inner] = True

    def note_scale(self, scale: Callable[[], float | torch.Tensor | None]) -> None:
        with self._session.guard:
            if (value := scale()) is not None:
                self._session.set_loss_scale(value)

    def run_framework_step(
        self, owner: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """For a step that may skip its optimizers, and goes on after them."""
        if self._depth == 0 and not self.capturing:
            self._session.before_update()
        self._depth += 1
        try:
            result = step(*args, **kwargs)
        finally:
            self._depth -= 1
        self._report(owner)
        return result

    def _after_step(self, optimizer: Optimizer, _args: Any, _kwargs: Any) -> None:
        # One that runs inside another's step is that one's business. Counting in hooks would go
        # wrong for good once a step had raised.
        frame: Any = sys._getframe()
        steps = 0
        while frame := frame.f_back:
            steps += frame.f_code is _STEP_CODE
        if steps <= 1:
            self._report(optimizer)

    def _report(self, owner: Any) -> None:
        if self._depth != 0:
            return
        with self._session.guard:
            if self._captured is not None:
                self._captured.append(weakref.ref(owner))
            elif self._is_followed(owner):
                self._count(id(owner), isinstance(owner, Optimizer))

    def _is_followed(self, owner: Any) -> bool:
        if owner not in self._followed:
            inner = list(torch_optimizers(owner))
            known = any(self._followed.get(optimizer) for optimizer in inner)
            self._followed[owner] = known or self._session.trains_watched_model(owner)
            if self._followed[owner]:
                self.follow(owner)
        return self._followed[owner]

    def _count(self, key: int, is_plain: bool) -> None:
        if self._expected is None:
            self._expected = (
                {id(o) for o in self.optimizers if o.param_groups} if is_plain else set()
            )
            self._expected -= {id(vars(o).get("optim")) for o in self.optimizers}  # ZeRO's own.
        if key in self._stepped:  # Some have sat this step out, and the next one is over too.
            self._end(state_is_current=False)
        self._stepped.add(key)
        if self._stepped >= self._expected:
            self._end(state_is_current=True)

    def _end(self, state_is_current: bool) -> None:
        self._expected, self._stepped = self._stepped, set()
        self._session.end_step(state_is_current)

    def _scale(self, original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if not torch.compiler.is_compiling():
            self.note_scale(lambda: scaler._scale)  # `get_scale` would wait for the GPU.
        return scaled

    def _scaler_step(
        self, original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        optimizer = args[0] if args else kwargs.get("optimizer")
        owner = next(torch_optimizers(optimizer), optimizer)
        return self.run_framework_step(owner, original, scaler, *args, **kwargs)

    def _capture_begin(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._captured = []
        return result

    def _capture_end(self, original: Callable[..., Any], graph: Any, /, *args: Any) -> Any:
        self._graphs[graph], self._captured = self._captured or [], None
        return original(graph, *args)

    def _replay(self, original: Callable[..., Any], graph: Any, /) -> Any:
        """A captured optimizer steps when its graph is replayed, and the step ends outside that."""
        result = original(graph)
        self._session.note_replay()
        for reference in self._graphs.get(graph, ()):
            if (owner := reference()) is not None:
                self._report(owner)
        return result

    def _shadow(self, original: Callable[..., Any], hook: Any, /) -> Any:
        """Under `Join`, a rank that is out of data answers the others' collectives for a step."""
        result = original(hook)
        if hook.ddp.require_forward_param_sync:
            with self._session.guard:
                self._session.sit_out_step()
        return result
