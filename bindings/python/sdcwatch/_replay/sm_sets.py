"""Finds the SMs that get an operation wrong. See Note [A GPU as its own reference]."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._capture.tensor_file import TensorFile
from .._capture.writer import FORMAT as CAPTURE
from . import trace
from .kernels import Code
from .operation import OperationReplay
from .tracer import Tracer

_RUNS_AT_ONCE = 5
_CLUSTER_SMS = 8  # Kernels with clusters of blocks cannot run on fewer.


def locate(work: trace.Work, runs: int, identity: dict[str, Any], out: Path) -> None:
    """Writes sms.json into `out`. A step is first narrowed to one operation, on four large sets."""
    out.mkdir(mode=0o700, parents=True, exist_ok=True)
    answer: dict[str, Any] = {"sms": [], "convicts": False, "op": None}
    try:
        if not isinstance(work, OperationReplay):
            work, answer["op"] = _first_failing(work, identity, out)
        found, size = _on_smallest_sets(work, runs)
        answer |= {"detail": str(found), "failures": found.failures, "runs": found.runs}
        if found.names_sms:
            answer |= {"sms": found.sms, "convicts": _convicts(work, found, size, runs)}
    except (_C.Error, _Unnamed) as why:
        answer["detail"] = f"no SM is named, since {why}"
    (out / "sms.json").write_text(json.dumps(answer))


class _Unnamed(Exception):
    """Why no SM can be named."""


def _on_each(sets: _C.SmSets, run: Callable[[int], None]) -> list[list[int]]:
    """Calls `run` for each set, with the set's stream as the current one. Returns their SMs."""
    sms = []
    for index in range(len(sets)):
        torch.cuda.synchronize()
        stream = torch.cuda.ExternalStream(sets.open(index))
        with torch.cuda.stream(stream):
            run(index)
        stream.synchronize()
        sms.append(sets.sms())
        # Torch keeps memory and a workspace for each stream.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
    return sms


def _traced(work: trace.Work, expected: list[int] | None = None) -> Tracer:
    work.run(tracer := Tracer(work.names, expected or [], None))
    return tracer


def _sweep(work: trace.Work, least_sms: int, runs: int) -> _C.SmEvidence:
    sets = _C.SmSets(work.device.index, least_sms)
    digests: list[list[int]] = [[] for _ in range(len(sets))]

    def run(index: int) -> None:
        for tracer in (_traced(work) for _ in range(_RUNS_AT_ONCE)):
            if any(entry.sort == "inexact" for entry in tracer.entries):
                raise _Unnamed("the operation is not deterministic")
            digests[index].append(hash(tuple(tracer.results)) % (1 << 64))

    while True:
        sms = _on_each(sets, run)
        found = _C.SmEvidence(list(zip(sms, digests, strict=True)))
        # On a small set, each SM does far more of the work than it did in a whole run.
        if not found.wants_more_runs or len(digests[0]) >= max(20, runs // len(sets)):
            return found


def _on_smallest_sets(work: trace.Work, runs: int) -> tuple[_C.SmEvidence, int]:
    """Also returns the size that it has asked for."""
    try:
        return _sweep(work, 2, runs), 2
    except RuntimeError:
        return _sweep(work, _CLUSTER_SMS, runs), _CLUSTER_SMS


def _convicts(work: trace.Work, found: _C.SmEvidence, size: int, runs: int) -> bool:
    """A set that always differs alike could have been given another algorithm. So the same SMs must
    stand out again among sets of another size."""
    if found.wants_more_runs or not found.is_steady:
        return not found.wants_more_runs
    try:
        again = _sweep(work, 2 * size, runs)
    except RuntimeError:
        return False
    return bool(again.failures) and not set(again.sms).isdisjoint(found.sms)


def _first_failing(work: trace.Work, identity: dict[str, Any], out: Path) -> tuple[trace.Work, int]:
    """The step's first operation in which one set differs from the rest, and its index."""
    quarter = torch.cuda.get_device_properties(work.device).multi_processor_count // 4
    sets = _C.SmSets(work.device.index, quarter - quarter % (_CLUSTER_SMS if quarter >= 8 else 2))
    _traced(work)  # Models fill their caches in the first call.
    tracers: list[Tracer] = []

    def run(index: int) -> None:
        tracers.append(_traced(work, tracers[0].results if tracers else None))

    sms = _on_each(sets, run)
    pairs = zip(tracers, sms, strict=True)
    kept = [t.kept for t, own in pairs if t.kept is not None and len(own) == len(sms[0])]
    if not kept:
        raise _Unnamed("all sets of them agree on this step")
    first = min(kept, key=lambda entry: entry.index)
    path = trace.path_in(out, work.facts["rank"], "-operation")
    trace.write_operation(path, work, identity, tracers[0].entries[first.index], first, 0)
    if not path.exists():
        raise _Unnamed("the sets first differ in a kernel outside torch")
    return OperationReplay(TensorFile(path, CAPTURE), work.device, None, Code()), first.index
