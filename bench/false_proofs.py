"""Verifies a million operations on healthy ranks, and counts what is blamed.

torchrun --standalone --nproc-per-node 2 bench/false_proofs.py [--operations N]

Each rank is also judged by its own evidence alone, as `on_fault` does.
"""

import argparse
import json
import random
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable

import timing

# isort: split
import common
import torch
import torch.distributed as dist
import torch.nn.functional as F

import sdcwatch

DTYPES = (torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64)
SIZES = (1, 2, 3, 7, 8, 16, 17, 31, 32, 33, 48, 64, 65, 100)
REPEATS = 24


def draw_work(shared: random.Random, device: torch.device) -> Callable[[], None]:
    """Ranks share the shapes, as in a job, but not the values."""
    dtype = shared.choice(DTYPES)
    m, k, n = (shared.choice(SIZES) for _ in range(3))
    if shared.random() < 0.04:  # Large enough for several threads.
        m, k, n = shared.choice([(130, 260, 70), (5, 3000, 9), (300, 64, 300)])
    flips = [shared.random() < 0.5 for _ in range(2)]
    threads, sort = shared.choice((1, 1, 1, 2, 3)), shared.randrange(7)
    alpha, beta = shared.choice((1, 1, 0.125, -0.3)), shared.choice((1, 1, 0, 0.7))
    limits = torch.finfo(dtype)
    scales = [1.0] * 6 + [limits.tiny**0.5, limits.tiny, limits.max**0.5 / 4, limits.max / 4]

    def values(*shape: int, flipped: bool = False) -> torch.Tensor:
        x = torch.randn(shape[::-1] if flipped else shape, dtype=torch.float64, device=device)
        x = [x, x, x, x.relu(), x.round(), x**9][random.randrange(6)] * random.choice(scales)
        return (x.T if flipped else x).to(dtype).requires_grad_()

    def work() -> None:
        torch.set_num_threads(threads)
        a, b = values(m, k, flipped=flips[0]), values(k, n, flipped=flips[1])
        if sort == 0:
            result = F.dropout(torch.addmm(values(n), a, b, alpha=alpha, beta=beta), 0.2)
        elif sort == 1:
            result = torch.baddbmm(
                values(2, m, n), values(2, m, k), b.expand(2, k, n), alpha=alpha, beta=beta
            )
        elif sort == 2:
            result = F.gelu(F.layer_norm(a @ b, [n], values(n), values(n)))
        elif sort == 4:
            images, filters = values(2, 3, m + 2, k + 2), values(4, 3, 3, 3)
            norm = F.batch_norm(F.conv2d(images, filters), None, None, training=True)
            result = F.max_pool2d(norm, 1)
        elif sort == 5:
            rows = torch.randint(m, (k,), device=device)
            result = a.index_add(0, rows, F.embedding(rows, a)).index_put((rows,), b[:, :1], True)
        elif sort == 6:
            wide = values(m, 64 * (1 + n % 3))
            result = F.silu(F.rms_norm(wide, wide.shape[1:])).softmax(-1).cumsum(0)
        else:
            query = (a @ b)[None, None]
            result = F.scaled_dot_product_attention(query, query, query, dropout_p=0.1 * flips[0])
        result.backward(values(*result.shape).detach())

    return work


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--operations", type=int, default=1_000_000)
    options.add_argument("--seed", type=int, default=1000)
    arguments = options.parse_args()
    device = common.join_job()
    shared = random.Random(arguments.seed)
    random.seed(own_seed := arguments.seed * 64 + dist.get_rank())
    torch.manual_seed(own_seed)
    totals: Counter[str] = Counter()
    proofs: list[sdcwatch.Proof] = []
    while totals["verified"] < arguments.operations:
        with tempfile.TemporaryDirectory() as mine:
            folder = [mine]
            dist.broadcast_object_list(folder)
            with sdcwatch.watch(
                torch.nn.Identity(),
                out=folder[0],
                verify=1,
                activations=False,
                on_fault=proofs.append,
            ) as watcher:
                for work in [draw_work(shared, device) for _ in range(200)] * REPEATS:
                    work()
                    watcher.step()
            dist.barrier()
            dump = subprocess.run(
                [timing.PROGRAM, "dump", folder[0]], capture_output=True, check=True
            )
            for row in map(json.loads, dump.stdout.splitlines()):
                totals["verified"] += row["checked"] if row["type"] == "effort" else 0
            verdict = subprocess.run(
                [timing.PROGRAM, "analyze", folder[0], "--json"], capture_output=True
            )
            for finding in json.loads(verdict.stdout)["findings"]:
                totals[finding["grade"]] += 1
                print(finding, flush=True)
            dist.barrier()
    print(
        f"rank {dist.get_rank()}: {totals['verified']:,} operations verified on all ranks; "
        f"the judge has {totals['proof']} proofs and {totals['suspicion']} suspicions, "
        f"and this rank alone has {len(proofs)} proofs"
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
