"""`sdcwatch.scan` beside the torch ops that give as much, on the same threads."""

from collections.abc import Callable
from functools import partial

import torch
from timing import best_seconds

import sdcwatch


def with_torch(tensor: torch.Tensor) -> tuple[object, ...]:
    return (
        torch.linalg.vector_norm(tensor),
        torch.aminmax(tensor),
        torch.isfinite(tensor).all(),
        torch.histc(tensor, 32, -8, 8),  # With its range given, which saves it a pass.
        torch.hash_tensor(tensor),
    )


def main() -> None:
    print("dtype     elements  threads  torch ms  sdcwatch ms  times faster")
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        for dtype in (torch.float32, torch.bfloat16):
            for count in (1 << 16, 1 << 22, 1 << 26):
                tensor = torch.randn(count).to(dtype)
                rivals: list[Callable[[], object]] = [
                    partial(with_torch, tensor),
                    partial(sdcwatch.scan, tensor),
                ]
                theirs, ours = best_seconds(rivals, rounds=max(5, (1 << 24) // count))
                name = str(dtype).removeprefix("torch.")
                print(
                    f"{name:8} {count:9} {threads:8} {1e3 * theirs:9.3f} "
                    f"{1e3 * ours:12.3f} {theirs / ours:13.1f}"
                )


if __name__ == "__main__":
    main()
