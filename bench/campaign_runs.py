"""Runs one case on all ranks, under each check."""

import contextlib
import json
import logging
import math
import shutil
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import common
import megatron_on_cpu
import timing
import torch
import torch.distributed as dist
from campaign_cases import Case
from megatron.core import parallel_state
from megatron.core.rerun_state_machine import RerunStateMachine
from megatron.core.utils import check_param_hashes_across_dp_replicas
from sdcguard import SDCGuard
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch

CLEAN_STEPS = 100  # Megatron's spike check learns for this long.
FAULTY_STEPS = 200
EVERY = 20  # Steps between the checks of weights, and between sdcguard's.


@dataclass(frozen=True)
class Alarm:
    check: str
    step: int  # From the start of the fault.
    rank: int | None


def prepare(device: torch.device) -> None:
    parallel_state.initialize_model_parallel()
    if device.type == "cpu":
        megatron_on_cpu.patch()
        torch.Tensor.cuda = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]
    logging.disable()


def faulty_rank(seed: int) -> int:
    return seed // 2 % dist.get_world_size()


@contextlib.contextmanager
def judged(
    model: Any, optimizer: Any, findings: list[Any], **options: Any
) -> Iterator[sdcwatch.Watcher]:
    """Watches the block, and then adds the program's findings to the list, on rank 0."""
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else ""]
    dist.broadcast_object_list(folder)
    with sdcwatch.watch(model, optimizer, out=folder[0], **options) as watcher:
        yield watcher
    dist.barrier()
    if dist.get_rank() == 0:
        command = [timing.PROGRAM, "analyze", folder[0], "--json"]
        findings += json.loads(subprocess.run(command, capture_output=True).stdout)["findings"]
        shutil.rmtree(folder[0])


class Baselines:
    """They look at this rank's own gradient norm, before the all-reduce."""

    def __init__(self, model: DistributedDataParallel) -> None:
        self.alarms: dict[str, Alarm] = {}
        self._model = model
        self._squares = 0.0
        self._past: list[float] = []
        self._megatron = RerunStateMachine()
        model.register_comm_hook(None, self._before_reduction)

    def end_step(self, step: int, loss: torch.Tensor) -> None:
        norm, self._squares = math.sqrt(self._squares), 0.0
        is_finite = math.isfinite(norm) and math.isfinite(loss.item())
        past = self._past[-50:]
        rank = dist.get_rank()
        if "NaN check" not in self.alarms:  # Else the job has ended.
            spikes = [
                self._megatron.is_unexpectedly_large(value, threshold=10, context=context)
                for context, value in (("loss", loss), ("grads", torch.tensor(norm)))
            ]
            odd = step >= 0 and norm - statistics.fmean(past) > 4 * statistics.pstdev(past)
            for check, fires in (
                ("NaN check", not is_finite),
                ("z > 4", odd),
                ("Megatron spike", any(spikes)),
            ):
                if fires:
                    self.alarms.setdefault(check, Alarm(check, step, rank))
        if is_finite:
            self._past.append(norm)
        if step % EVERY == EVERY - 1 and not check_param_hashes_across_dp_replicas(
            [self._model], cross_check=True
        ):
            self.alarms.setdefault("Megatron weights", Alarm("Megatron weights", step, None))

    def _before_reduction(
        self, _state: object, bucket: dist.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        self._squares += bucket.buffer().double().norm().item() ** 2
        return allreduce_hook(dist.group.WORLD, bucket)  # type: ignore[arg-type]


class CheckpointedBlock(common.Block):
    def __call__(self, x: torch.Tensor) -> Any:
        return checkpoint(super().__call__, x, use_reentrant=False)


def train(case: Case, setup: str, device: torch.device) -> list[Alarm]:
    """`setup` is "default", "checkpointing" or "sdcguard". The result is rank 0's."""
    torch.manual_seed(case.seed)
    gpt = common.GPT().to(device, torch.bfloat16 if case.seed % 2 else torch.float32)
    for block in gpt.blocks if setup == "checkpointing" else []:
        block.__class__ = CheckpointedBlock
    model = DistributedDataParallel(gpt)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
    batches = common.Batches(common.TEXT, case.seed * 64 + dist.get_rank(), device)
    options: dict[str, Any] = {} if case.verify is None else {"verify": case.verify}
    if setup == "checkpointing":
        options["verify"] = 0
    baselines = Baselines(model) if setup == "default" else None
    guard = (
        SDCGuard(every=1 if case.verify else EVERY, replicas=True).protect(gpt)
        if setup == "sdcguard"
        else None
    )
    findings: list[Any] = []
    # Checkpointing proves nothing until a layer has agreed for a while.
    first = -CLEAN_STEPS if setup in ("default", "checkpointing") else -EVERY

    with contextlib.ExitStack() as stack:
        if guard is None:
            stack.enter_context(judged(model, optimizer, findings, **options))
        for step in range(first, EVERY if case.verify else FAULTY_STEPS):
            if step == 0 and dist.get_rank() == faulty_rank(case.seed):
                if case.site == "weight":
                    sdcwatch.faults.corrupt(gpt.head.weight, **case.fault, seed=case.seed)
                elif case.site is not None:
                    stack.enter_context(
                        sdcwatch.faults.inject(case.site, **case.fault, seed=case.seed)
                    )
            tokens, targets = batches.next()
            with guard.on_step(step + EVERY) if guard else contextlib.nullcontext():
                loss = common.cross_entropy(model(tokens), targets)
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if baselines:
                baselines.end_step(step, loss)

    mine = list(baselines.alarms.values()) if baselines else []
    for event in guard.log.events if guard else []:
        named = (
            event.detail.get("suspect_ranks") if event.detector == "replica" else [dist.get_rank()]
        )
        mine += [Alarm("sdcguard", event.step - EVERY, rank) for rank in named or [None]]
    everyones: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, mine)
    ours = [
        Alarm(name, f["first_step"] + first, f["rank"])
        for f in findings
        for name in _names(f, setup)
    ]
    return ours + [alarm for alarms in everyones for alarm in alarms]


def _names(finding: Any, setup: str) -> list[str]:
    check, is_proof = finding["check"], finding["grade"] == "proof"
    if setup != "default":
        return [setup] if check == setup and is_proof else []
    if check == "statistics":
        return ["statistics"]
    return ["recompute" if check == "recompute" else "replicas and collectives"] if is_proof else []


def multiply(
    dtype: torch.dtype,
    depth: int,
    fault: dict[str, Any],
    seed: int,
    device: torch.device,
) -> list[Alarm]:
    """24 GEMMs of 40 by `depth` by 24 on each rank, all checked. The fault starts at the fifth."""
    torch.manual_seed(seed * 64 + dist.get_rank())
    findings: list[Any] = []
    with contextlib.ExitStack() as stack:
        watcher = stack.enter_context(
            judged(torch.nn.Identity(), None, findings, activations=False, verify=1)
        )
        for step in range(-4, 20):
            if step == 0 and dist.get_rank() == faulty_rank(seed):
                stack.enter_context(sdcwatch.faults.inject("gemm", **fault, seed=seed))
            left, right = (
                torch.randn(40, depth, device=device),
                torch.randn(24, depth, device=device),
            )
            torch.mm((left * 2 / depth**0.5).to(dtype), right.to(dtype).T)
            watcher.step()
    proofs = [f for f in findings if f["grade"] == "proof"]
    return [Alarm("recompute", f["first_step"] - 4, f["rank"]) for f in proofs]
