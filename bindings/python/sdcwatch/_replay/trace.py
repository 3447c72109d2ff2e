"""Runs one member's work repeatedly, and writes a trace: the digest of every result of each run."""

import os
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from .._capture import environment, tensor_file
from .._capture.tensor_file import CaptureError, TensorFile
from .._capture.values import TensorStage, encode, form_of
from .._capture.writer import FORMAT as CAPTURE
from .tracer import KeptEntry, TraceEntry, Tracer

FORMAT = "sdcwatch-trace"
_MODULUS = 1 << 64


class Work(Protocol):
    """What can be replayed: a step or an operation."""

    file: TensorFile
    device: torch.device
    names: dict[int, str]  # Of modules and weights, by id.
    # For the trace's manifest: job_id, run, rank, step, variant, notes, shows_symptom, matches_job.
    facts: dict[str, Any]

    def run(self, tracer: Tracer) -> None: ...


def path_in(folder: Path, rank: int, suffix: str = "") -> Path:
    return folder / f"rank{rank:05}{suffix}.safetensors"


def record(work: Work, runs: int, identity: dict[str, Any], out: Path, like: Path | None) -> None:
    """Runs `work` that many times, and writes its trace into `out`.

    It keeps the tensors of the first entry that differs from the trace `like`, or is kept there.
    Without `like`, it keeps those of the first entry in which its own runs differ.
    """
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    rank = work.facts["rank"]
    subject = f"{work.file.metadata.get('checksum', work.facts['run'])} {work.facts['variant']}"
    expected, wanted = [], None
    if like is not None:
        other = TensorFile(path_in(like, rank), FORMAT)
        if other.manifest["subject"] != subject:
            raise CaptureError(f"{other.path} is a trace of another capture, or of another step")
        expected = [digest % _MODULUS for digest in other.read("results")[0].tolist()]
        wanted = other.manifest["kept"] and other.manifest["kept"]["index"]

    work.run(Tracer(work.names, [], None))  # Models fill their caches in the first call.
    results: list[Tensor] = []
    operands: list[Tensor] = []
    entries: list[Any] = []
    kept: KeptEntry | None = None
    for run in range(runs):
        tracer = Tracer(work.names, expected, wanted)
        work.run(tracer)
        if run == 0:
            entries, facts = tracer.entries, dict(work.facts)
            expected = expected or tracer.results
        results.append(_row(tracer.results, len(entries)))
        operands.append(_row(tracer.operands, len(entries)))
        if tracer.kept is not None and (kept is None or tracer.kept.index < kept.index):
            kept = tracer.kept

    manifest = facts | identity | {"subject": subject, "entries": entries, "kept": None}
    manifest["platform"] = environment.platform_of(work.device)
    tensors = {"results": torch.stack(results), "operands": torch.stack(operands)}
    os.makedirs(out, mode=0o700, exist_ok=True)
    if kept is not None and kept.index < len(entries):
        manifest["kept"] = {"index": kept.index, "dtype": form_of(kept.result)["dtype"]}
        tensors["kept"] = kept.result
        right = expected[kept.index] if kept.index < len(expected) else None
        failures = sum(int(row[kept.index]) % _MODULUS != right for row in results)
        path = path_in(out, rank, "-operation")
        write_operation(path, work, identity, entries[kept.index], kept, failures / runs)
    tensor_file.write(path_in(out, rank), FORMAT, manifest, tensors)


def _row(digests: list[int], length: int) -> Tensor:
    """Digests as int64, cut or padded to `length`. A run of another length has differed earlier."""
    signed = [digest - _MODULUS * (digest >> 63) for digest in digests[:length]]
    return torch.tensor(signed + [0] * (length - len(signed)), dtype=torch.int64, device="cpu")


def write_operation(
    path: Path,
    work: Work,
    identity: dict[str, Any],
    entry: TraceEntry,
    kept: KeptEntry,
    failure_rate: float,
) -> None:
    """Writes the kept operation as a capture of its own, which needs no model."""
    if kept.operation is None or kept.operation.namespace != "aten":
        return
    stage = TensorStage()
    tensors: list[Tensor] = []
    try:
        arguments = encode(list(kept.arguments), tensors)
        inputs = [stage.add(f"input{i}", t, is_private=True) for i, t in enumerate(tensors)]
    except CaptureError:
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    stage.complete()
    keys = ("job_id", "run", "rank", "step", "node_id", "gpu_uuid", "pci_address")
    manifest = {key: (work.facts | identity)[key] for key in keys} | {
        "platform": environment.platform_of(work.device),
        "kind": "operation",
        "operation": kept.operation.name(),
        "module": entry.module,
        "phase": entry.phase,
        "arguments": arguments,
        "inputs": inputs,
        "device": "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu",
        "settings": environment.settings(),
        "failure_rate": failure_rate,
    }
    tensor_file.write(path, CAPTURE, manifest, stage.tensors)
