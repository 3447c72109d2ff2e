"""Claims room for a capture and writes it, on a thread of its own, since the disk may stall."""

import contextlib
import math
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _C
from . import tensor_file
from .values import TensorStage

FORMAT = "sdcwatch-capture"
_JOINING_SECONDS = 5.0
_HEAD_START_SECONDS = 0.5
_STALL_SECONDS = 10.0
_ODD_INFLOW_RATIO = 4  # Past this, a pipeline stage is taken to have been sent its bad numbers.


@dataclass
class PendingWrite:
    """A capture as the training thread hands it over. `copied` fires when its tensors arrive."""

    reason: _C.CaptureReason
    only_joins: bool
    manifest: dict[str, Any]
    stage: TensorStage
    copied: torch.cuda.Event | None


class Writer:
    """Writes each capture on a thread of its own, if the job's control file grants it."""

    def __init__(
        self, monitor: _C.TorchMonitor, folder: Path, capacity_bytes: int, in_full: bool
    ) -> None:
        self._monitor = monitor
        self._folder = folder
        self._capacity_bytes = capacity_bytes
        self._in_full = in_full
        self._started = time.time()
        self._threads: list[threading.Thread] = []
        self._last_progress = time.monotonic()
        self._closed_at = math.inf

    def is_too_busy(self, reason: _C.CaptureReason, step: int) -> bool:
        """At most two writes run at once, since each holds a copy of the weights.

        It does not warn of NaNs and spikes, which may come in every step.
        """
        self._threads = [thread for thread in self._threads if thread.is_alive()]
        is_busy = len(self._threads) >= 2
        if is_busy and reason not in (_C.CaptureReason.nan, _C.CaptureReason.spike):
            self._warn(step, "two captures are still being written")
        return is_busy

    def submit(self, pending: PendingWrite) -> None:
        thread = threading.Thread(target=self._serve, args=(pending,), daemon=True)
        thread.name = "sdcwatch-capture"
        try:
            thread.start()
            self._threads.append(thread)
        except RuntimeError:  # Python 3.12 starts no thread during exit.
            self._serve(pending)

    def close(self) -> None:
        """Waits for the writes, for as long as they make progress."""
        self._note_progress()
        self._closed_at = self._last_progress
        for thread in self._threads:
            while thread.is_alive() and time.monotonic() - self._last_progress < _STALL_SECONDS:
                thread.join(0.1)

    def _note_progress(self) -> None:
        self._last_progress = time.monotonic()

    def _serve(self, pending: PendingWrite) -> None:
        rank, step = self._monitor.rank, pending.manifest["step"]
        try:
            if pending.copied is not None:
                pending.copied.synchronize()
            if (folder := self._write(pending)) is not None:
                _print_line(f"rank {rank} has captured step {step}, in {folder}")
        except Exception as error:
            self._warn(step, error)

    def _warn(self, step: int, why: object) -> None:
        _print_line(f"warning: rank {self._monitor.rank} cannot capture step {step}: {why}")

    def _write(self, pending: PendingWrite) -> Path | None:
        manifest, stage = pending.manifest, pending.stage
        inflow = _inflow_ratio(manifest, stage)
        manifest["is_downstream"] = manifest["has_other_stages"] and inflow > _ODD_INFLOW_RATIO
        weights = (form for model in manifest["models"] for form in model["weights"].values())
        has_nan_weights = any(_peak(stage.tensors[form["key"]]) == math.inf for form in weights)
        # A NaN did not begin in weights that it has reached, so other ranks should claim first.
        is_secondary = manifest["is_downstream"] or has_nan_weights
        grant = self._join(manifest) if pending.only_joins else self._claim(pending, is_secondary)
        if grant is None:
            return None
        token, has_room, reason = grant
        manifest["occasion"] = reason.name
        stage.complete()
        _read_digests(manifest["calls"])

        if not self._in_full:
            manifest["missing"] = 'the job keeps digests only (captures="digests")'
            manifest["command"] = None
            for call in manifest["calls"]:
                call["arguments"] = None  # Texts and lists of tokens are data too.
        elif not has_room:
            manifest["missing"] = "the job's captures have reached job_capture_bytes"
        elif manifest["weights_step"] != manifest["step"] and has_nan_weights:
            manifest["missing"] = "NaN had reached the weights before the host heard of it"
        kept = {key: t for key, t in stage.tensors.items() if self._in_full and has_room}
        if manifest["missing"]:
            kept = {key: tensor for key, tensor in kept.items() if key.startswith("call")}

        folder = self._folder / f"step{manifest['step']}-rank{manifest['members'][0]}-{token:016x}"
        self._folder.mkdir(parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        manifest["name"] = folder.name
        path = folder / f"rank{manifest['rank']:05}.safetensors"
        if path.exists():
            return None
        tensor_file.write(path, FORMAT, manifest, kept, self._note_progress)
        return folder

    def _spread_seconds(self) -> float:
        """The time over which a large job spreads its claims, so that most ranks need make none."""
        return 2.0 if self._monitor.world_size > 64 else 0.0

    def _claim(
        self, pending: PendingWrite, is_secondary: bool
    ) -> tuple[int, bool, _C.CaptureReason] | None:
        """Asks for the step's grant: its token, whether tensors fit, and the reason. Or None."""
        manifest, members = pending.manifest, pending.manifest["members"]
        turn = self._spread_seconds() * members[0] / self._monitor.world_size
        if is_secondary:
            turn += self._spread_seconds() + _HEAD_START_SECONDS
        time.sleep(turn)
        nbytes = pending.stage.nbytes * len(members) if self._in_full else 0
        capacity_bytes = max(0, self._capacity_bytes - self._earlier_bytes())
        return self._monitor.claim(
            manifest["step"], members[0], pending.reason, nbytes, capacity_bytes
        )

    def _join(self, manifest: dict[str, Any]) -> tuple[int, bool, _C.CaptureReason] | None:
        """Waits a while for the grant that another member of the group has claimed."""
        began, spread = time.monotonic(), 2 * self._spread_seconds()
        while (grant := self._monitor.find_grant(manifest["step"], manifest["members"][0])) is None:
            end = min(began + _JOINING_SECONDS, self._closed_at + 2 * _HEAD_START_SECONDS)
            if time.monotonic() > end + spread:
                return None
            time.sleep(max(0.1, self._monitor.world_size / 4000))
        return grant

    def _earlier_bytes(self) -> int:
        """What the folder held before this attempt began."""
        total = 0
        for path in self._folder.rglob("*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                total += status.st_size if status.st_mtime < self._started else 0
        return total


def _print_line(text: str) -> None:
    print(f"sdcwatch: {text}\n", end="", file=sys.stderr, flush=True)


def _peak(tensor: Tensor) -> float:
    """The largest magnitude, which is infinite if there is a NaN."""
    if not tensor.is_floating_point():
        return 0
    summary = _C.scan([tensor])[0]
    return math.inf if summary.nan_count or summary.inf_count else summary.abs_max


def _inflow_ratio(manifest: dict[str, Any], stage: TensorStage) -> float:
    """The largest magnitude that other stages sent in the symptom's step, over that of others."""
    if (symptom := manifest["symptom"]) is None:
        return 0
    most = 0.0
    for side in ("inputs", "gradients") if symptom["kind"] == "gradient" else ("inputs",):
        peaks: dict[int, float] = {}
        for call in manifest["calls"]:
            for form in filter(None, call[side] or ()):
                if "key" in form and (side == "gradients" or form["requires_grad"]):
                    peak = _peak(stage.tensors[form["key"]])
                    peaks[call["step"]] = max(peaks.get(call["step"], 0), peak)
        then = peaks.pop(manifest["step"], 0)
        usual = min(filter(None, peaks.values()), default=math.inf)
        most = max(most, then if then == math.inf else then / usual)
    return most


def _read_digests(calls: list[dict[str, Any]]) -> None:
    for call in calls:
        for holder, key in [
            (call, "output_digest"),
            *((form, "digest") for form in call["inputs"]),
        ]:
            if isinstance(holder[key], Tensor):
                holder[key] = f"{_C.read_digest(holder[key]):016x}"
