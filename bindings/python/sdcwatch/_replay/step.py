"""Runs the calls of a captured step, forward and backward."""

import math
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._capture import environment
from .._capture.context import DIGESTED_ELEMENTS
from .._capture.tensor_file import CaptureError, TensorFile
from .._capture.values import decode, outputs_in, restore, tensors_in
from .._capture.weights import named_buffers, named_weights
from .._frameworks.dtensor import distributed_like
from .._model.wrappers import walk
from .tracer import Tracer


def choose_calls(manifests: list[Any], wanted: int | None) -> list[list[Any]]:
    """For each member, the calls of one step that every member can replay.

    The step is `wanted`, or else the captured one, or else the newest that has such calls.
    """
    first = manifests[0]
    held = sorted({call["step"] for call in first["calls"]}, reverse=True)
    if wanted is not None and wanted not in held:
        raise CaptureError(f"the capture holds steps {sorted(held)}, and not {wanted}")
    for step in [first["step"], *held] if wanted is None else [wanted]:
        calls = ([call for call in each["calls"] if call["step"] == step] for each in manifests)
        rows = [row for row in zip(*calls, strict=False) if not any(c["missing"] for c in row)]
        if rows:
            return [list(column) for column in zip(*rows, strict=True)]
    reasons = (call["missing"] for each in manifests for call in each["calls"] if call["missing"])
    raise CaptureError(f"the step cannot be replayed: {next(reasons, 'its members share no call')}")


class StepReplay:
    """One member's part of a captured step, as `trace.Work`. `present` are the replayed ranks."""

    def __init__(
        self,
        file: TensorFile,
        calls: list[Any],
        models: dict[int, nn.Module],
        device: torch.device,
        present: list[int],
    ) -> None:
        manifest = file.manifest
        self.file = file
        self.device = device
        self._calls = calls
        self._models = models
        self._peak = 0.0
        self._saw_site = False
        self._prefixes = {model["number"]: model["prefix"] for model in manifest["models"]}
        self._weights: dict[str, Any] = {}
        self.names: dict[int, str] = {}
        self._symptom = manifest["symptom"] if calls[0]["step"] == manifest["step"] else None
        for number, model in self._models.items():
            prefix = self._prefixes[number]
            for name, module in walk(model, prefix.rstrip(".")):
                self.names.setdefault(id(module), name)
                if self._is_site("activation", name if module is not model else f"{prefix}output"):
                    module.register_forward_hook(self._observe_activation)
            for name, owner, key in named_weights(model):
                if id(weight := owner._parameters[key]) not in self.names:
                    self.names[id(weight)] = prefix + name
                    self._weights[prefix + name] = weight

        self.facts = {key: manifest[key] for key in ("job_id", "run", "rank")}
        self.facts["step"] = calls[0]["step"]
        self.facts["variant"] = f"step {calls[0]['step']} of ranks {present}"
        self.facts["notes"] = self._notes(present)
        self._is_as_in_job = present == manifest["members"] and all(
            call["has_own_weights"] for call in calls
        )

    def run(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._reset()
        outputs_agree = []
        with tracer.tracing():
            for tracer.call, call in enumerate(self._calls):
                outputs_agree.append(self._run_call(call))
            for name, weight in self._weights.items():
                for gradient in (weight.grad, getattr(weight, "main_grad", None)):
                    if gradient is not None:
                        tracer.add_result("gradient", name, gradient)
                        if self._is_site("gradient", name) and all(
                            map(_has_gradients, self._calls)
                        ):
                            self._observe(gradient)
        compared = [agrees for agrees in outputs_agree if agrees is not None]
        self.facts["matches_job"] = all(compared) if compared and self._is_as_in_job else None
        self.facts["shows_symptom"] = self._shows_symptom()

    def _run_call(self, call: Any) -> bool | None:
        """Runs one call. Returns whether its output is the job's, or None if that is unknown."""
        model, tracer = self._models[call["model"]], self._tracer
        with tracer.paused():
            inputs = [
                self._load(form).requires_grad_(form["requires_grad"]) for form in call["inputs"]
            ]
            environment.apply_settings(call["settings"])
            states = {name: self.file.read(f["key"]) for name, f in call["generators"].items()}
            environment.set_generator_states(states, self.device)
        # The model may change an input in place, which autograd forbids for a leaf.
        inputs = [t.clone() if t.requires_grad else t for t in inputs]
        args, kwargs, stage_input = decode(call["arguments"], inputs, self.device)
        if stage_input is not None:
            model.set_input_tensor(stage_input)  # type: ignore[operator]

        tracer.phase = "forward"
        with environment.autocasting(call["autocast"], self.device):
            output = model(*args, **kwargs)
        outputs = outputs_in(output)
        if isinstance(output, Mapping) and self._is_site("training_loss", "loss"):
            self._observe(output.get("loss"))
        with tracer.paused():
            agrees = _agrees(outputs, call["output_digest"])
            roots, gradients = self._gradients_for(outputs, call)
        tracer.phase = "backward"
        if roots:
            torch.autograd.backward(roots, gradients)
        return agrees

    def _gradients_for(self, outputs: list[Tensor], call: Any) -> tuple[list[Tensor], list[Tensor]]:
        """The roots of the backward pass, and their gradients: the job's, or else random ones."""
        if not _has_gradients(call):
            generator = torch.Generator().manual_seed(0)
            parts = map(_C.local_part, outputs[:1])
            synthetic = [
                (torch.randn(p.shape, generator=generator) / p.numel()).to(p) for p in parts
            ]
            return outputs[:1], list(map(distributed_like, outputs, synthetic))
        roots, gradients = [], []
        for index, form in enumerate(call["gradients"]):
            if form is None:
                continue
            sizes = list(_C.local_part(outputs[index]).shape) if index < len(outputs) else None
            if sizes != form["sizes"]:
                raise CaptureError(
                    f"the factory's model is not the job's: its output {index} has sizes {sizes}, "
                    f"not {form['sizes']}"
                )
            roots.append(outputs[index])
            gradients.append(distributed_like(outputs[index], self._load(form)))
        return roots, gradients

    def _load(self, form: Any) -> Tensor:
        return restore(form, self.file, self.device, self.file.manifest["device"] == "cpu")

    def _reset(self) -> None:
        """Undoes what the last run has changed, so that each run starts alike."""
        self._peak, self._saw_site = 0.0, False
        random.seed(0)
        if "numpy" in sys.modules:
            sys.modules["numpy"].random.seed(0)
        for weight in self._weights.values():
            weight.grad = None
            if hasattr(weight, "main_grad"):
                weight.main_grad.zero_()
        for described in self.file.manifest["models"]:
            for name, owner, key in named_buffers(self._models[described["number"]]):
                if name in described["buffers"]:
                    owner._buffers[key] = self._load(described["buffers"][name])
                elif (buffer := owner._buffers[key]) is not None:
                    owner._buffers[key] = buffer.to(self.device)

    def _notes(self, present: list[int]) -> list[str]:
        manifest, calls, notes = self.file.manifest, self._calls, []
        if absent := [rank for rank in manifest["members"] if rank not in present]:
            notes.append(f"ranks {absent} of the group are not in the capture, and sent nothing")
        if not all(call["has_own_weights"] for call in calls):
            step, other = calls[0]["step"], manifest["weights_step"]
            later = f"of step {other}" if other != step else "as a later update in it left them"
            notes.append(f"step {step} ran on the weights {later}")
        if len(calls) < (made := sum(c["step"] == calls[0]["step"] for c in manifest["calls"])):
            notes.append(f"{len(calls)} of the step's {made} calls are in the capture")
        if not all(map(_has_gradients, calls)):
            notes.append("the backward pass ran on a made-up gradient")
        return notes

    def _is_site(self, kind: str, site: str) -> bool:
        """Whether the job saw its NaN or spike here."""
        symptom = self._symptom
        return symptom is not None and (symptom["kind"], symptom["site"]) == (kind, site)

    def _observe_activation(self, _module: nn.Module, _args: Any, output: Any) -> None:
        self._observe(next((t for t in tensors_in(output) if t.is_floating_point()), None))

    def _observe(self, tensor: Tensor | None) -> None:
        if tensor is not None:
            with self._tracer.paused():
                summary = _C.scan([_C.local_part(tensor)])[0]
            is_finite = summary.nan_count + summary.inf_count == 0
            self._peak = max(self._peak, summary.abs_max if is_finite else math.inf)
            self._saw_site = True

    def _shows_symptom(self) -> bool | None:
        """A spike has recurred if the peak is nearer the job's than the usual, on a log scale."""
        if self._symptom is None or not self._saw_site:
            return None
        if self._symptom["is_non_finite"]:
            return self._peak == math.inf
        return self._peak > math.sqrt(self._symptom["value"]) * math.sqrt(self._symptom["usual"])


def _has_gradients(call: Any) -> bool:
    return any(call["gradients"] or ())


def _agrees(outputs: list[Tensor], digest: str | None) -> bool | None:
    if digest is None or not outputs or not _C.is_readable(part := _C.local_part(outputs[0])):
        return None
    return _C.read_digest(_C.digest_of_end(part, DIGESTED_ELEMENTS).cpu()) == int(digest, 16)
