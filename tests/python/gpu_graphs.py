"""Jobs for test_gpu_graphs.py: one small model, captured in each way that jobs capture theirs."""

import contextlib
import copy
import gc
import itertools

import common
import torch
import torch.distributed as dist
import triton
import triton.language as tl
from loops import bits_of
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import sdcwatch

WIDTH = 32
WARM_UP_STEPS = 2


@triton.jit
def shrink(source, target, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at) * 0.75)


class Shrink(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        result = torch.empty_like(x)
        shrink[(x.numel() // 128,)](x, result, BLOCK=128)
        return result

    @staticmethod
    def backward(_context, gradient):
        return gradient * 0.75


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        return self.dropout(self.down(Shrink.apply(self.up(x)).tanh()))


class Model(nn.ModuleList):
    def __init__(self, checkpoints=False, dropout=0.0):
        super().__init__([Block(dropout), Block(0.0)])
        self.checkpoints = checkpoints

    def forward(self, x):
        for block in self:
            if self.checkpoints:
                x = checkpoint(block, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x)
        return x


class Faults:
    """Has cudasim strike while a graph is launched, and only then. Make it before `watch`."""

    specs = ()
    seeds = itertools.count(1)

    def __init__(self):
        replay = torch.cuda.CUDAGraph.replay

        def faulty(graph):
            with self.striking():
                replay(graph)

        torch.cuda.CUDAGraph.replay = faulty

    @contextlib.contextmanager
    def striking(self):
        if self.specs:
            import cudasim

            cudasim.set_faults(*(f"{spec},seed={next(self.seeds)}" for spec in self.specs))
        yield
        if self.specs:
            cudasim.set_faults()


def captured(function, warm_up_steps=WARM_UP_STEPS, before_capture=lambda: None):
    """As torchtitan does it: eager at first, and on a stream of its own."""
    stream, graph, calls = torch.cuda.Stream(), torch.cuda.CUDAGraph(), []

    def step():
        calls.append(None)
        if len(calls) <= warm_up_steps:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function()
            torch.cuda.current_stream().wait_stream(stream)
            return
        if len(calls) == warm_up_steps + 1:
            before_capture()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                function()
        graph.replay()

    step.graph = graph
    return step


def stepper(kind, model, optimizer, x, start_watching):
    """A function that trains one step on what `x` holds."""

    def passes(run=model):
        optimizer.zero_grad()
        run(x).square().mean().backward()

    def whole(run=model):
        passes(run)
        optimizer.step()

    if kind == "watched late":
        return captured(whole, before_capture=start_watching)
    start_watching()
    if kind == "step":
        return captured(whole)
    if kind == "passes":
        graphed = captured(passes)
        return lambda: (graphed(), optimizer.step())
    if kind == "trees":
        compiled = torch.compile(model, mode="reduce-overhead")
        return lambda: whole(compiled)
    if kind == "layers":
        samples = tuple((torch.randn_like(x, requires_grad=i != 0),) for i in range(len(model)))
        torch.cuda.make_graphed_callables(tuple(model), samples)
    return whole


def trials_in_turn(outs):
    """Returns the MiB of the GPU that torch does not hold, after each."""
    gc.disable()
    held = []
    for out in outs:
        train("step", [({"out": out, "verify": 1}, ())], 7)
        free, total = torch.cuda.mem_get_info()
        held.append((total - free - torch.cuda.memory_reserved()) >> 20)
    return held


def train(kind, runs, steps, faulty_from=None):
    """Each run is `watch`'s settings, or None, and cudasim's faults. Returns each one's weights."""
    faults, results = Faults(), []
    for settings, specs in runs:
        torch.manual_seed(0)
        model = Model(kind == "passes", dropout=0.1 * (kind == "step")).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True)
        x = torch.zeros(16, WIDTH, device="cuda")
        with contextlib.ExitStack() as stack:

            def start_watching(settings=settings, model=model, optimizer=optimizer, stack=stack):
                if settings is not None:
                    stack.enter_context(sdcwatch.watch(model, optimizer, **settings))

            step = stepper(kind, model, optimizer, x, start_watching)
            for number in range(steps):
                faults.specs = specs if faulty_from is not None and number >= faulty_from else ()
                x.normal_()
                with faults.striking() if kind == "eager" else contextlib.nullcontext():
                    step()
                torch.cuda.synchronize()
        results.append(bits_of(copy.deepcopy(nn.ParameterList(model.parameters())).cpu()))
    return results


def ddp_in_a_graph(out, steps, flip_step):
    """DDP wants 11 steps before a capture. Rank 1 gets a bit of a weight wrong in a replay."""
    device = common.join_job()
    faults = Faults()
    model = nn.Linear(WIDTH, WIDTH).to(device)
    with torch.cuda.stream(torch.cuda.Stream()):
        wrapped = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    x = torch.zeros(4, WIDTH, device=device)
    torch.cuda.synchronize()

    def whole():
        optimizer.zero_grad()
        wrapped(x).square().mean().backward()
        optimizer.step()

    with sdcwatch.watch(wrapped, optimizer, out=out, verify=0, scan_bytes_per_step=1 << 30):
        step = captured(whole, warm_up_steps=11)
        for number in range(steps):
            is_struck = (dist.get_rank(), number) == (1, flip_step)
            faults.specs = ["op=aten,kernel=add_,bit=12,count=1"] * is_struck
            x.normal_(dist.get_rank())
            step()
            torch.cuda.synchronize()
        step.graph.reset()
        dist.destroy_process_group()  # It would hang if a copy of the graph were left.


def with_a_faulty_sm(out, fault, steps=40):
    import cudasim

    model = Model().cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with sdcwatch.watch(model, optimizer, out=out, verify=1):
        for step in range(steps):
            if step == 10:
                cudasim.set_faults(fault)
            optimizer.zero_grad()
            model(torch.randn(64, WIDTH, device="cuda")).square().mean().backward()
            optimizer.step()
            torch.cuda.synchronize()
