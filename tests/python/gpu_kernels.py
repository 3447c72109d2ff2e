"""Jobs for test_gpu_kernels.py. Triton reads a kernel's source, so they need a file."""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import nn

import sdcwatch


@triton.jit
def accumulate(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(target + at, at < count) + tl.load(source + at, at < count)
    tl.store(target + at, total, at < count)


@triton.jit
def through_a_table(table, BLOCK: tl.constexpr):
    target = tl.load(table).to(tl.pointer_type(tl.float32)) + tl.arange(0, BLOCK)
    tl.store(target, tl.load(target) + 1)


def hand_written(out, fault=None):
    """Returns what the kernels have left. The second is given a view, and writes past its end."""
    ones, sums, counts = (torch.full((256,), value, device="cuda") for value in (1.0, 0.0, 0.0))
    wide = torch.zeros(2, 128, device="cuda")
    table = torch.tensor([counts.data_ptr()], device="cuda")
    watcher = sdcwatch.watch(nn.Linear(1, 1).cuda(), out=out, verify=1)
    for step in range(28):
        if fault and step == 22:
            import cudasim

            cudasim.set_faults(fault)
        accumulate[lambda meta: (256 // meta["BLOCK"],)](ones, sums, 256, BLOCK=128)
        accumulate[(2,)](ones, wide[0], 256, BLOCK=128)
        through_a_table[(1,)](table, BLOCK=256)
        watcher.step()
        torch.cuda.synchronize()
    return [each.unique().tolist() for each in (sums, wide, counts)]


def with_atomics(out):
    """Attention with dropout and a scatter, which sum in any order, and a compiled function."""
    torch.manual_seed(0)
    q = torch.randn(1, 2, 64, 16, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    indices = torch.randint(3, (64,), device="cuda")
    fused = torch.compile(lambda x: F.silu(x) * x.sum(-1, keepdim=True))
    watcher = out and sdcwatch.watch(nn.Linear(1, 1).cuda(), out=out, verify=1)
    for _ in range(7):
        result = F.scaled_dot_product_attention(q, q, q, dropout_p=0.2)
        torch.autograd.grad(result, q, result.detach())
        values = fused(F.dropout(result.detach()[0, 0].float(), 0.1))
        torch.zeros(3, 16, device="cuda").index_add_(0, indices, values)
        if watcher:
            watcher.step()
        torch.cuda.synchronize()
    return values.tolist(), torch.cuda.get_rng_state().tolist()


def with_a_faulty_compiled_kernel(out):
    fused = torch.compile(lambda x: F.silu(x) * x.sum(-1, keepdim=True))
    watcher = sdcwatch.watch(nn.Linear(1, 1).cuda(), out=out, verify=1)
    for step in range(26):
        if step == 22:
            sdcwatch.faults.inject("compiled", max_strikes=1)
        fused(torch.randn(64, 16, device="cuda"))
        watcher.step()
        torch.cuda.synchronize()
