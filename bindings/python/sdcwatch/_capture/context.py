"""The rolling context: what each call of a model took in, over the last few steps."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._frameworks import megatron
from . import environment
from .tensor_file import CaptureError
from .values import TensorStage, encode, form_of, outputs_in

# An error anywhere in a model reaches the end of its output, or is left for a replay to find.
DIGESTED_ELEMENTS = 1 << 14
_MAX_CALLS_PER_STEP = 1024
_MAX_STEPS_AHEAD = 64
_ALL = 1 << 62


@dataclass(slots=True)
class ModelCall:
    """One microbatch, in one model."""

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
    grad_hooks: list[tuple[_C.OutputGradHook, str]] | None = (
        None  # With the output's kind of device.
    )
    output_digest: Tensor | None = None
    nbytes: int = 0
    missing: str | None = None

    def evict(self, inputs: list[Tensor]) -> None:
        self.digests = [_C.digest_of_end(tensor, _ALL) for tensor in inputs]
        self.drop_inputs("its inputs did not fit in context_bytes")

    def drop_inputs(self, why: str) -> None:
        self.inputs = self.grad_hooks = None
        self.originals = []
        self.missing = why

    def add_to(self, stage: TensorStage, key: str) -> dict[str, Any]:
        """Its part of a manifest. Digests are tensors still, which may not have arrived."""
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
    """Tensors stay on their device. Past `most_bytes`, the oldest steps keep digests alone.

    A copy on a GPU is a launch. So once the first steps have shown that the job leaves its inputs
    alone, those are held in place of copies.
    """

    def __init__(self, steps: int, max_bytes: int, gpu: int) -> None:
        self.calls: deque[ModelCall] = deque()
        self._steps = steps
        self._max_bytes = max_bytes
        self._gpu = gpu
        self._nbytes = 0
        self._in_step = 0
        self._steps_seen = 0
        self._reuses_inputs = False
        self._cost = [0, 0]

    def forget_before(self, step: int, unobserved: int) -> None:
        """As `step` begins. A GPU's symptom may still come for `unobserved`, and any step after."""
        self._steps_seen += 1
        self.check_inputs()
        oldest = min(step - self._steps + 1, max(unobserved, step - _MAX_STEPS_AHEAD))
        while self.calls and self.calls[0].step < oldest:
            self._nbytes -= self.calls.popleft().nbytes

    def check_inputs(self) -> None:
        """Lets go of held inputs that the job has overwritten, and has all later ones copied."""
        for call in self.calls:
            if any(tensor._version != version for tensor, version in call.originals):
                self._reuses_inputs = True
                call.originals = []
                if call.is_borrowed:
                    call.drop_inputs("the job has overwritten its inputs")

    def take_cost(self) -> list[int]:
        """The launches made since the last call, and the bytes that they move."""
        cost, self._cost = self._cost, [0, 0]
        return cost

    def enter(
        self, model: int, module: nn.Module, arguments: Any, step: int, updates: int, in_full: bool
    ) -> ModelCall | None:
        """A step that is kept `in_full` has no limit, since its tensors go to the host."""
        goes_on = bool(self.calls) and self.calls[-1].step == step
        self._in_step = self._in_step + 1 if goes_on else 1
        if self._in_step > _MAX_CALLS_PER_STEP:
            return None
        settings = self.calls[-1].settings if goes_on else environment.settings()
        states = environment.generator_states(self._gpu)
        call = ModelCall(model, step, updates, settings, environment.autocasts(), states)
        self.calls.append(call)

        tensors: list[Tensor] = []
        try:
            call.arguments = encode([*arguments, megatron.stage_input(module)], tensors)
            if not all(map(_C.is_readable, tensors)):
                raise CaptureError("an input is sparse, or a subclass such as DTensor")
        except CaptureError as error:
            call.missing = str(error)
            return call
        call.forms = [form_of(tensor) for tensor in tensors]
        if in_full:
            call.inputs = [t.detach().to("cpu", non_blocking=True, copy=True) for t in tensors]
        elif self._reserve(call, sum(tensor.nbytes for tensor in tensors)):
            self._keep(call, [tensor.detach() for tensor in tensors], tensors)
        else:
            self._evict(call, tensors)
        return call

    def leave(self, call: ModelCall, output: Any, in_full: bool) -> None:
        outputs = outputs_in(output)
        parts = [_C.local_part(tensor) for tensor in outputs]
        # On a GPU a digest is a launch, and one in a step shows whether a replay matches the job.
        is_wanted = self._gpu < 0 or in_full or self._in_step == 1
        if is_wanted and parts and _C.is_readable(parts[0]):
            call.output_digest = _C.digest_of_end(parts[0], DIGESTED_ELEMENTS)
            self._charge(1, 0)
        # Beside a loss, the other results are taken to be for reading only.
        if parts and parts[0].numel() == 1:
            outputs, parts = outputs[:1], parts[:1]
        nbytes = sum(part.nbytes for part in parts)
        if call.inputs is not None and (in_full or self._reserve(call, nbytes)):
            call.grad_hooks = [
                (_C.OutputGradHook(each, in_full), each.device.type) for each in outputs
            ]
            self._charge(sum(part.numel() > 1 for part in parts), 2 * nbytes)

    def _keep(self, call: ModelCall, inputs: list[Tensor], given: list[Tensor]) -> None:
        if self._gpu >= 0 and not self._reuses_inputs and all(map(_can_be_held, given)):
            # A collective or another library may refill a buffer, and leave its version as it was.
            held = {t.data_ptr() for earlier in self.calls for t, _ in earlier.originals}
            self._reuses_inputs = any(tensor.data_ptr() in held for tensor in inputs)
            call.originals = [(tensor, tensor._version) for tensor in inputs]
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


def _can_be_held(tensor: Tensor) -> bool:
    """Not an activation, whose buffer a pipeline reuses, nor a small view of much memory."""
    if not tensor.is_cuda or tensor.requires_grad or tensor.is_inference():
        return False
    return tensor.untyped_storage().nbytes() <= max(2 * tensor.nbytes, 1 << 20)


def is_recordable(gpu: int) -> bool:
    """Not for a tracer's stand-ins, nor for a graph, whose replays call no Python."""
    is_traced = torch._C._len_torch_dispatch_stack() != 0 or torch.compiler.is_compiling()
    return not is_traced and (gpu < 0 or not torch.cuda.is_current_stream_capturing())
