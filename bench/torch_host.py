"""The host's time in each of the hooks, on tensors so small that nothing else counts.

python bench/torch_host.py

bindings/torch/core/hook_costs.hpp has these figures, rounded, for the budget.
"""

import functools
import statistics
import tempfile
from collections.abc import Callable
from typing import Any

import timing
import torch
from torch import Tensor, nn

import sdcwatch

COUNT = 200
MICROBATCHES = 32


class Nothing(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x


class Layers(nn.Module):
    """A model that calls its parts, and computes next to nothing."""

    def __init__(self, layers: int, inner: int, weights: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Nothing() for _ in range(layers))
        for layer in self.layers:
            layer.unused = nn.Parameter(torch.ones(2), requires_grad=False)
        self.inner = Nothing()
        self.calls = inner
        self.weights = nn.ParameterList(torch.ones(2) for _ in range(weights + 1))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            layer(x)
        inner = self.inner
        for _ in range(self.calls):
            inner(x)
        return x


def added_ns(model: nn.Module, work: Callable[[], object], rounds: int = 40) -> float:
    """The least time of `work` in a watched step, over the least in an unwatched one."""
    weight = next(p for p in model.parameters() if p.requires_grad)
    optimizer = torch.optim.SGD([weight], lr=0)

    def best() -> float:
        times = []
        for _ in range(rounds):
            model(torch.ones(2))
            times.append(timing.seconds(work))
            weight.sum().backward()
            optimizer.step()
            model.zero_grad()
        return min(times)

    added = []
    for _ in range(5):
        unwatched = best()
        # With no budget nothing is due, and so all that is left is the hooks.
        with (
            tempfile.TemporaryDirectory() as out,
            sdcwatch.watch(model, optimizer, out=out, budget=0, replicas=False),
        ):
            added.append(best() - unwatched)
    return 1e9 * statistics.median(added)


def repeat(call: Callable[..., object], *arguments: Any, times: int = COUNT) -> Callable[[], None]:
    def work() -> None:
        for _ in range(times):
            call(*arguments)

    return work


def ops() -> dict[str, float]:
    """The kernels stay after the first watcher, so the unwatched times must come before it."""
    x = torch.ones(2, 2)
    calls = {
        "mm": repeat(torch.mm, x, x),
        "addmm": repeat(torch.addmm, x, x, x),
        "add": repeat(torch.add, x, x),
        "cumsum, which is boxed": repeat(torch.cumsum, x, 0),
        "silu": repeat(torch._C._nn.silu, x),
        "native_layer_norm": repeat(torch.native_layer_norm, x, [2], None, None, 1e-5),
    }
    # A view is never hooked, and shows how the machine's speed has moved in between.
    rivals = [*calls.values(), repeat(torch.t, x)]
    *before, yardstick = timing.best_seconds(rivals, 2000)
    model = Layers(0, 0, 0)
    with tempfile.TemporaryDirectory() as out, sdcwatch.watch(model, out=out, budget=0) as watcher:
        for _ in range(7):  # In the first steps, and in one of 16 later, every op is measured.
            model(x)
            for call in calls.values():
                call()
            watcher.step()
        *after, later = timing.best_seconds(rivals, 2000)
    return {
        f"an op that is not due ({name})": 1e9 * (watched * yardstick / later - plain) / COUNT
        for name, plain, watched in zip(calls, before, after, strict=True)
    }


def main() -> None:
    results = ops()
    x = torch.ones(2)

    def of_calls(model: nn.Module) -> float:
        return added_ns(model, repeat(model, x, times=MICROBATCHES)) / MICROBATCHES

    results["a call of the model, with its context"] = base = of_calls(Layers(1, 0, 0))
    results["a layer whose turn it is not"] = (of_calls(Layers(COUNT + 1, 0, 0)) - base) / COUNT
    results["a module that is not watched"] = (of_calls(Layers(1, COUNT, 0)) - base) / COUNT

    model = Layers(1, 0, COUNT - 1)
    weights = list(model.weights)
    backward = functools.partial(torch.autograd.backward, weights, [x.clone() for _ in weights])
    accumulate = repeat(backward, times=MICROBATCHES)
    results["a gradient"] = added_ns(model, accumulate, 10) / MICROBATCHES / COUNT

    model = Layers(1, 0, 0)
    results["the end of a step"] = added_ns(model, torch.optim.SGD(model.weights, lr=0).step)
    for name, nanoseconds in results.items():
        print(f"{name}: {nanoseconds:,.0f} ns")


if __name__ == "__main__":
    main()
