"""The rolling context: what each call of a model took in, over the last few steps."""

from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._frameworks import megatron
from .._torch.internals import version_of
from . import environment
from .tensor_file import CaptureError
from .values import TensorStage, encode, form_of, outputs_in

# How many of an output's last elements are digested, to show whether a replay matches the job.
DIGESTED_ELEMENTS = 1 << 14
_MAX_CALLS_PER_STEP = 1024
_MAX_STEPS_AHEAD = 64
_ALL = 1 << 62
_IN_GRAPH = -1  # In place of a step.


@dataclass(frozen=True)
class _KeptGradient:
    """Stands in for a hook in a call that a CUDA graph has replayed."""

    gradient: Tensor | None

    def get(self) -> Tensor | None:
        return self.gradient


@dataclass(slots=True)
class ModelCall:
    """One call of a model, on one microbatch: all that a replay needs but the weights."""

    model: int
    step: int
    updates: int  # How many updates of the weights came before it.
    settings: dict[str, Any]
    autocast: dict[str, str]
    generators: dict[str, Tensor]
    arguments: Any = None
    forms: list[dict[str, Any]] = field(default_factory=list)
    inputs: list[Tensor] | None = None
    # On a GPU: the job's own inputs with their versions, and whether `inputs` has them uncopied.
    originals: list[tuple[Tensor, int]] = field(default_factory=list)
    is_borrowed: bool = False
    digests: list[Tensor] = field(default_factory=list)  # Of inputs that are not kept.
    # For each output: the hook that keeps its gradient, and its type of device.
    grad_hooks: list[tuple[_C.OutputGradHook | _KeptGradient, str]] | None = None
    output_digest: Tensor | None = None
    nbytes: int = 0
    missing: str | None = None  # Why it cannot be replayed.

    def describe(self, module: nn.Module, arguments: Any) -> list[Tensor] | None:
        """Notes the arguments, and returns their tensors. None if they cannot be kept."""
        tensors: list[Tensor] = []
        try:
            self.arguments = encode([*arguments, megatron.stage_input(module)], tensors)
            if not all(map(_C.is_readable, tensors)):
                raise CaptureError("an input is sparse, or a subclass such as DTensor")
        except CaptureError as error:
            self.missing = str(error)
            return None
        self.forms = [form_of(tensor) for tensor in tensors]
        return tensors

    def evict(self, inputs: list[Tensor]) -> None:
        """Keeps only the digests of the inputs."""
        self.digests = [_C.digest_of_end(tensor, _ALL) for tensor in inputs]
        self.drop_inputs("its inputs did not fit in context_bytes")

    def drop_inputs(self, why: str) -> None:
        self.inputs = self.grad_hooks = None
        self.originals = []
        self.missing = why

    def add_to(self, stage: TensorStage, key: str) -> dict[str, Any]:
        """Stages the call's tensors, and returns its part of a manifest.

        The digests in that are still tensors, which may be on their way from the GPU.
        """
        inputs = [
            form | {"digest": digest.to("cpu", non_blocking=True)}
            for form, digest in zip(self.forms, self.digests, strict=False)
        ]
        for index, tensor in enumerate(self.inputs or ()):
            inputs.append(stage.add(f"{key}.input{index}", tensor, is_private=True))
            inputs[-1] |= {name: self.forms[index][name] for name in ("requires_grad", "device")}
        gradients: list[dict[str, Any] | None] = []
        for index, (grad_hook, device) in enumerate(self.grad_hooks or ()):
            gradients.append(None)
            if (got := grad_hook.get()) is not None:
                # One that is on its way to the host has not arrived, so it must not be copied.
                form = stage.add(
                    f"{key}.gradient{index}", got, is_private=got.device.type != device
                )
                form["device"] = device
                gradients[-1] = form
        digest = self.output_digest
        return {
            "model": self.model,
            "step": self.step,
            "missing": self.missing,
            "arguments": self.arguments,
            "inputs": inputs,
            "gradients": gradients,
            "output_digest": None if digest is None else digest.to("cpu", non_blocking=True),
            "generators": {
                name: stage.add(f"{key}.generator.{name}", state, is_private=True)
                for name, state in self.generators.items()
            },
            "autocast": self.autocast,
            "settings": self.settings,
        }


class RollingContext:
    """The calls of the last `steps` steps. Past `max_bytes`, the oldest keep digests alone.

    Tensors stay on their device. A copy on a GPU costs a launch, so once the first steps have shown
    that the job does not overwrite its inputs, the context borrows them instead of copying them.
    """

    def __init__(self, steps: int, max_bytes: int, gpu: int) -> None:
        self.calls: deque[ModelCall] = deque()
        self.graphed: list[ModelCall] = []  # Those of the CUDA graph that is being captured.
        self._steps = steps
        self._max_bytes = max_bytes
        self._gpu = gpu
        self._nbytes = 0
        self._calls_in_step = 0
        self._steps_seen = 0
        self._reuses_inputs = False
        self._cost = [0, 0]

    def forget_before(self, step: int, unobserved: int) -> None:
        """Drops old calls as `step` begins. Those from `unobserved` on stay, within a limit, since
        the GPU's scans of them have not arrived and may yet show a NaN or a spike."""
        self._steps_seen += 1
        self.check_inputs()
        oldest = min(step - self._steps + 1, max(unobserved, step - _MAX_STEPS_AHEAD))
        while self.calls and self.calls[0].step < oldest:
            self._nbytes -= self.calls.popleft().nbytes

    def check_inputs(self) -> None:
        """Drops borrowed inputs that the job has overwritten, and has all later ones copied."""
        for call in self.calls:
            if any(version_of(tensor) != version for tensor, version in call.originals):
                self._reuses_inputs = True
                call.originals = []
                if call.is_borrowed:
                    call.drop_inputs("the job has overwritten its inputs")

    def take_cost(self) -> list[int]:
        """For the budget: the launches made since it last asked, and the bytes that they move."""
        cost, self._cost = self._cost, [0, 0]
        return cost

    def enter(
        self, model: int, module: nn.Module, arguments: Any, step: int, updates: int, in_full: bool
    ) -> ModelCall | None:
        """Keeps a call's inputs. With `in_full` they go to the host, whatever their size."""
        is_same_step = bool(self.calls) and self.calls[-1].step == step
        self._calls_in_step = self._calls_in_step + 1 if is_same_step else 1
        if self._calls_in_step > _MAX_CALLS_PER_STEP:
            return None
        settings = self.calls[-1].settings if is_same_step else environment.settings()
        states = environment.generator_states(self._gpu)
        call = ModelCall(model, step, updates, settings, environment.autocasts(), states)
        self.calls.append(call)
        if (tensors := call.describe(module, arguments)) is None:
            return call
        if in_full:
            call.inputs = [t.detach().to("cpu", non_blocking=True, copy=True) for t in tensors]
        elif self._reserve(call, sum(tensor.nbytes for tensor in tensors)):
            self._keep(call, [tensor.detach() for tensor in tensors], tensors)
        else:
            self._evict(call, tensors)
        return call

    def enter_graph(self, model: int, module: nn.Module, arguments: Any) -> ModelCall:
        """For a call that a CUDA graph captures. The graph copies its inputs in each replay."""
        call = ModelCall(model, _IN_GRAPH, 0, environment.settings(), environment.autocasts(), {})
        self.graphed.append(call)
        if (tensors := call.describe(module, arguments)) is not None:
            if self._reserve(call, sum(tensor.nbytes for tensor in tensors)):
                call.inputs = [tensor.detach().clone() for tensor in tensors]
            else:
                call.evict(tensors)
        return call

    def add_replayed(
        self, graphed: ModelCall, step: int, updates: int, generators: dict[str, Tensor]
    ) -> None:
        """Keeps what a graph's call has just had, which the next replay will overwrite."""
        call = replace(graphed, step=step, updates=updates, generators=generators, nbytes=0)
        self.calls.append(call)
        if call.inputs is not None and not self._reserve(call, graphed.nbytes):
            self._evict(call, call.inputs)
        else:
            call.digests = [digest.clone() for digest in call.digests]
        if call.inputs is not None:
            call.inputs = [tensor.clone() for tensor in call.inputs]
            call.grad_hooks = call.grad_hooks and [
                (_KeptGradient(None if (got := hook.get()) is None else got.clone()), device)
                for hook, device in call.grad_hooks
            ]
        if call.output_digest is not None:
            call.output_digest = call.output_digest.clone()
        self._charge(2 * (len(call.forms) + 2), 4 * call.nbytes)

    def leave(self, call: ModelCall, output: Any, in_full: bool) -> None:
        """Digests the call's output, and has the gradients that come back for it kept."""
        outputs = outputs_in(output)
        parts = [_C.local_part(tensor) for tensor in outputs]
        # On a GPU a digest costs a launch, and one a step is enough to check a replay.
        is_first = len(self.graphed) == 1 if call.step == _IN_GRAPH else self._calls_in_step == 1
        is_wanted = self._gpu < 0 or in_full or is_first
        if is_wanted and parts and _C.is_readable(parts[0]):
            call.output_digest = _C.digest_of_end(parts[0], DIGESTED_ELEMENTS)
            self._charge(1, 0)
        # If the first result is a loss, no gradient is expected for the others.
        if parts and parts[0].numel() == 1:
            outputs, parts = outputs[:1], parts[:1]
        nbytes = sum(part.nbytes for part in parts)
        if call.inputs is not None and (in_full or self._reserve(call, nbytes)):
            call.grad_hooks = [
                (_C.OutputGradHook(each, in_full), each.device.type) for each in outputs
            ]
            self._charge(sum(part.numel() > 1 for part in parts), 2 * nbytes)

    def _keep(self, call: ModelCall, inputs: list[Tensor], given: list[Tensor]) -> None:
        if self._gpu >= 0 and not self._reuses_inputs and all(map(_can_borrow, given)):
            # A collective or another library may refill a buffer, and leave its version as it was.
            held = {t.data_ptr() for earlier in self.calls for t, _ in earlier.originals}
            self._reuses_inputs = any(tensor.data_ptr() in held for tensor in inputs)
            call.originals = [(tensor, version_of(tensor)) for tensor in inputs]
            call.is_borrowed = not self._reuses_inputs and self._steps_seen > self._steps
        if call.is_borrowed:
            call.inputs = inputs
        else:
            call.inputs = [tensor.clone() for tensor in inputs]
            self._charge(len(inputs), 2 * sum(tensor.nbytes for tensor in inputs))

    def _evict(self, call: ModelCall, inputs: list[Tensor]) -> None:
        call.evict(inputs)
        self._charge(len(inputs), sum(tensor.nbytes for tensor in inputs))

    def _charge(self, launches: int, nbytes: int) -> None:
        self._cost[0] += launches
        self._cost[1] += nbytes

    def _reserve(self, call: ModelCall, nbytes: int) -> bool:
        """Makes room for the call's tensors by evicting earlier steps. False if it cannot."""
        if call.step == _IN_GRAPH:  # The graph's own copies may take a quarter as much again.
            fits = 4 * (nbytes + sum(each.nbytes for each in self.graphed)) <= self._max_bytes
            call.nbytes += nbytes if fits else 0
            return fits
        if nbytes > self._max_bytes:
            return False
        if self._nbytes + nbytes > self._max_bytes:
            for older in self.calls:
                if older.step != call.step and older.inputs is not None:
                    self._evict(older, older.inputs)
                    self._nbytes, older.nbytes = self._nbytes - older.nbytes, 0
                    if self._nbytes + nbytes <= self._max_bytes:
                        break
            else:
                return False
        self._nbytes += nbytes
        call.nbytes += nbytes
        return True


def _can_borrow(tensor: Tensor) -> bool:
    """False for an activation, whose buffer a pipeline reuses, and a small view of much memory."""
    if not tensor.is_cuda or tensor.requires_grad or tensor.is_inference():
        return False
    return tensor.untyped_storage().nbytes() <= max(2 * tensor.nbytes, 1 << 20)


def is_in_graph(gpu: int) -> bool:
    """Whether a CUDA graph is being captured, whose replays call no Python."""
    return gpu >= 0 and torch.cuda.is_current_stream_capturing()
