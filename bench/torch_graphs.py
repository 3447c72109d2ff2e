"""Times a job whose step is one CUDA graph: unwatched, with no check due, and by default.

python bench/torch_graphs.py [--layers N] [--width N] [--steps N]

It needs a GPU. The last line is what making a variant of the graph takes the host.
"""

import argparse
import contextlib
import tempfile
import time
from typing import Any

import torch
from torch import nn

import sdcwatch


def step_times(arguments: argparse.Namespace, settings: dict[str, Any] | None) -> list[list[float]]:
    """For each replay, the seconds until the host and until the GPU were done with it."""
    torch.manual_seed(0)
    width = arguments.width
    blocks = (
        (nn.LayerNorm(width), nn.Linear(width, width), nn.GELU()) for _ in range(arguments.layers)
    )
    model = nn.Sequential(*(nn.Sequential(*block) for block in blocks)).to("cuda", torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True, capturable=True)
    x = torch.randn(2 * width, width, device="cuda", dtype=torch.bfloat16)

    def step() -> None:
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()

    times = []
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        if settings is not None:
            stack.enter_context(sdcwatch.watch(model, optimizer, out=out, **settings))
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            step()
            step()
        with torch.cuda.graph(graph, stream=stream):
            step()
        for _ in range(arguments.steps):
            start = time.perf_counter()
            graph.replay()
            queued = time.perf_counter()
            torch.cuda.synchronize()
            times.append([queued - start, time.perf_counter() - start])
    return times[arguments.steps // 4 :]


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--layers", type=int, default=64)
    options.add_argument("--width", type=int, default=4096)
    options.add_argument("--steps", type=int, default=120)
    arguments = options.parse_args()
    means = []
    for name, settings in (("unwatched", None), ("no check due", {"verify": 0}), ("default", {})):
        host, whole = zip(*step_times(arguments, settings), strict=True)
        means.append(sum(whole) / len(whole))
        print(f"{name:>13}: {1e3 * means[-1]:.3f} ms a step, {means[-1] / means[0] - 1:+.2%}")
    print(f"the host's longest replay: {1e3 * max(host):.1f} ms")


if __name__ == "__main__":
    main()
