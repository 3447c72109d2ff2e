"""The ranks of the GPU tests. They are forked after its import, which must not start CUDA."""

import ctypes
import os
import sys
from dataclasses import dataclass

import common
import jobs
import torch
import torch.distributed as dist
from loops import adam, loss_of
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook

import sdcwatch

STEPS = 8
WARM_UP_STEPS = 2
# No claim rests on a default budget.
SETTINGS = {
    "SDCWATCH_VERIFY": 0.25,
    "SDCWATCH_SCAN_BYTES_PER_STEP": 1 << 30,
    "SDCWATCH_STATE_BYTES_PER_STEP": 1 << 30,
    "SDCWATCH_LOG_BYTES_PER_STEP": 1 << 20,
}
# Each for cudasim, whose rate is per element, and for sdcwatch.faults, whose rate is per call.
FAULTS = {
    "gemm": ("op=gemm,bit=0,rate=0.00004", {"effect": "low_mantissa_bit", "rate": 0.2}),
    "optimizer": (
        "op=aten,kernel=addcdiv,bit=12,count=1",
        {"effect": "sign_bit", "max_strikes": 1},
    ),
    "collective": ("op=nccl,bit=0,count=1", {"effect": "low_mantissa_bit", "max_strikes": 1}),
}


@dataclass
class Fault:
    """Sets in at `step` on the GPU of `rank`. It counts steps itself, unknown to sdcwatch."""

    kind: str
    rank: int
    step: int
    by_simulator: bool
    _steps_done: int = 0

    def end_step(self):
        self._steps_done += 1
        if self._steps_done != self.step or dist.get_rank() != self.rank:
            return
        for_simulator, for_drill = FAULTS[self.kind]
        if self.by_simulator:
            import cudasim

            cudasim.set_faults(for_simulator)
        else:
            sdcwatch.faults.inject(self.kind, **for_drill)


def train(job, arguments=(), fault=None):
    """Runs a job of this file as a rank, and gives the UUID of its GPU, as torch has it.

    A job takes a function to call after each step, and then `arguments`.
    """
    torch.use_deterministic_algorithms(True)
    job(fault.end_step if fault else lambda: None, *arguments)
    uuid = torch.cuda.get_device_properties(int(os.environ["LOCAL_RANK"])).uuid
    return os.environ.get("SDCWATCH_DEVICE_ID", f"GPU-{uuid}")


def example(end_step, script, *arguments):
    register_optimizer_step_post_hook(lambda *_: end_step())
    jobs.example(script, [*arguments, "--steps", STEPS])
    assert torch.cuda.max_memory_allocated() > 0, "it has fallen back on the CPU"


def _start(**shape):
    device = common.join_job()
    assert device.type == "cuda"
    return common.GPT(**shape).to(device), common.Batches(common.TEXT, dist.get_rank(), device)


def _watch(model, **options):
    optimizer = adam(model, **options)
    sdcwatch.watch(model, optimizer)
    return optimizer


def _step(optimizer, loss, by_hand=False):
    """`by_hand` averages the gradients over the ranks, for a model under no wrapper."""
    optimizer.zero_grad()
    loss.backward()
    if by_hand:
        for weight in optimizer.param_groups[0]["params"]:
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
    optimizer.step()
    return loss.detach()


def _loop(model, optimizer, batches, end_step, by_hand=False):
    for _ in range(STEPS):
        loss = _step(optimizer, loss_of(model, batches), by_hand).item()
        end_step()
    common.leave_job(model.parameters(), loss)


def compiled_blocks(end_step):
    gpt, batches = _start()
    for block in gpt.blocks:
        block.compile()
    model = DistributedDataParallel(gpt)
    _loop(model, _watch(model), batches, end_step)


def compiled_model(end_step, mode):
    gpt, batches = _start(depth=1)
    model = torch.compile(DistributedDataParallel(gpt), mode=mode)
    _loop(model, _watch(model), batches, end_step)


def graph_per_layer(end_step):
    """Without DDP, which races when a bucket's gradients are accumulated in different streams."""
    model, batches = _start()
    optimizer = _watch(model)
    samples = [(torch.randn(4, 32, 32, device="cuda", requires_grad=True),) for _ in model.blocks]
    torch.cuda.make_graphed_callables(tuple(model.blocks), tuple(samples))
    _loop(model, optimizer, batches, end_step, by_hand=True)


def graph_per_step(end_step):
    """Without DDP, which wants 11 steps before a capture."""
    model, batches = _start()
    optimizer = _watch(model, capturable=True)
    inputs = batches.next()

    def one_step():
        return _step(optimizer, common.cross_entropy(model(inputs[0]), inputs[1]), by_hand=True)

    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP_STEPS):
            one_step()
            end_step()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = one_step()
    for _ in range(STEPS - WARM_UP_STEPS):
        for held, new in zip(inputs, batches.next(), strict=True):
            held.copy_(new)
        graph.replay()
        last_loss = loss.item()  # Checks are skipped while the host is far ahead of the GPU.
        end_step()
    graph.reset()  # NCCL would wait for ever to destroy a communicator that a graph holds.
    common.leave_job(model.parameters(), last_loss)


def without_waiting(_end_step):
    model, batches = _start()
    optimizer = _watch(model, capturable=True)
    tokens, _ = batches.next()
    for index in range(STEPS):
        torch.cuda.set_sync_debug_mode("error" if index >= WARM_UP_STEPS else "default")
        loss = _step(optimizer, model(tokens).square().mean())
    torch.cuda.set_sync_debug_mode("default")
    common.leave_job(model.parameters(), loss.item())


def short_of_memory(habit):
    """Needs all but 100 MiB of the GPU in the end. An unwatched job would have that."""
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda()
    optimizer = _watch(model)

    def train():
        _step(optimizer, model(torch.ones(4, 8, device="cuda")).sum()).item()

    train()
    free, _ = torch.cuda.mem_get_info()
    for spare in [1500, 1500, 900, 520, 300, 170, 100] if habit == "grows" else [100] * 7:
        torch.empty(free - (spare << 20), dtype=torch.uint8, device="cuda")
        if habit == "empties":
            torch.cuda.empty_cache()
        train()
        train()
    train()


def scan_elsewhere():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    on_cpu = [
        torch.randn(300, 70).to(kind).T for kind in (torch.float32, torch.bfloat16, torch.int8)
    ]
    on_cpu += [torch.empty(0), torch.eye(5).to_sparse()]
    for found, expected in zip(
        sdcwatch.scan([t.to(device) for t in on_cpu]), sdcwatch.scan(on_cpu), strict=True
    ):
        assert (found.digest, found.histogram) == (expected.digest, expected.histogram)
    flags, active = ctypes.c_uint(), ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(
        0, ctypes.byref(flags), ctypes.byref(active)
    )
    assert bool(active.value) == (device.index == 0)


def transformer_engine():
    """A program of its own, since the shim for cuBLAS must be loaded before torch."""
    import transformer_engine.pytorch as te

    torch.manual_seed(0)
    model = torch.nn.Sequential(te.LayerNormLinear(128, 256), te.Linear(256, 128)).cuda()
    optimizer = _watch(model)
    inputs = torch.randn(64, 128, device="cuda")

    def loss():
        with te.fp8_autocast(enabled=torch.cuda.get_device_capability() >= (8, 9)):
            return model(inputs).square().mean()

    for _ in range(STEPS):
        _step(optimizer, loss())
    print([sdcwatch.scan(p).digest for p in model.parameters()])


if __name__ == "__main__":
    globals()[sys.argv[1]]()
