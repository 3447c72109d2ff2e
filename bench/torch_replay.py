"""What the rolling context costs, and how a capture and its replay grow with the model.

python bench/torch_replay.py context|scale
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timing

# isort: split
import common
import torch
from torch import nn

import sdcwatch
from sdcwatch._capture.capturer import Capturer

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def stepper(model: nn.Module, sequences: int, context: int) -> tuple[Any, Callable[[], None]]:
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batches = common.Batches(common.TEXT, 0, DEVICE, context)

    def step() -> None:
        tokens, targets = batches.next(sequences)
        common.cross_entropy(model(tokens), targets).backward()
        optimizer.step()
        optimizer.zero_grad()

    return optimizer, step


def context() -> None:
    """Times the hooks where they run, with cold caches. They cost too little to see in a step."""
    spent = [0.0]

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = method(*args, **kwargs)
            spent[0] += time.perf_counter() - start
            return result

        return call

    for name in ("enter", "leave", "before_update", "end_step"):
        setattr(Capturer, name, timed(getattr(Capturer, name)))
    for width, depth, sequences, length in ((32, 2, 4, 32), (256, 4, 8, 128), (384, 6, 16, 256)):
        model = common.GPT(width, depth, length).to(DEVICE)
        optimizer, step = stepper(model, sequences, length)
        steps, hooks = [], []
        with tempfile.TemporaryDirectory() as out, sdcwatch.watch(model, optimizer, out=out):
            for _ in range(25):
                spent[0] = 0
                steps.append(timing.seconds(step))
                hooks.append(spent[0])
        whole, part = statistics.median(steps), statistics.median(hooks)
        print(f"a step of {1e3 * whole:.0f} ms: {1e6 * part:.0f} us, {100 * part / whole:.3f}%")


def build() -> nn.Module:
    return common.GPT(width=512, depth=int(os.environ["DEPTH"]), context=64)


def save_plainly(model: nn.Module, path: Path) -> tuple[float, float, object]:
    """The least that a capture must do. The copy is held, so that a capture gets new pages too."""
    copies: list[torch.Tensor] = []

    def write() -> None:
        with path.open("wb") as file:
            torch.save(copies, file)
            os.fsync(file.fileno())

    weights = (weight.detach().to("cpu", copy=True) for weight in model.parameters())
    return timing.seconds(lambda: copies.extend(weights)), timing.seconds(write), copies


def scale() -> None:
    for depth in (3, 30):
        os.environ["DEPTH"] = str(depth)
        model = build().to(DEVICE)
        optimizer, step = stepper(model, 2, 64)
        with tempfile.TemporaryDirectory() as out:
            watcher = sdcwatch.watch(model, optimizer, out=out)
            usual = min(timing.seconds(step) for _ in range(3))
            copying, saving, _copies = save_plainly(model, Path(out, "plain.pt"))
            copying += timing.seconds(step) - usual  # The copy has taken the step's free pages.
            watcher.capture()
            held_up = timing.seconds(step) - usual
            writing = timing.seconds(watcher.close)
            [capture] = Path(out).glob("captures/step*")
            nbytes = sum(path.stat().st_size for path in capture.iterdir())
            command = [timing.PROGRAM, "replay", str(capture), f"--factory={__file__}:build"]
            start = time.perf_counter()
            replay = subprocess.Popen([*command, "--trace", f"{out}/t"])
            _, status, usage = os.wait4(replay.pid, 0)
            assert status == 0
        print(
            f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f}M parameters: "
            f"{nbytes / 2**20:.0f} MiB, the step held up {held_up:.2f} s, "
            f"written in {writing:.2f} s more; "
            f"a plain copy holds it up {copying:.2f} s, and torch.save takes {saving:.2f} s; "
            f"10 runs in {time.perf_counter() - start:.1f} s and {usage.ru_maxrss >> 10} MiB"
        )


if __name__ == "__main__":
    measures = {"context": context, "scale": scale}
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("measure", choices=measures)
    measures[options.parse_args().measure]()
