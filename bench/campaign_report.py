"""Turns the campaign's results into tables and a plot."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from matplotlib.figure import Figure

CHECKS = [
    "recompute",
    "checkpointing",
    "statistics",
    "replicas and collectives",
    "NaN check",
    "z > 4",
    "Megatron spike",
    "Megatron weights",
    "sdcguard",
]


@dataclass(frozen=True)
class Result:
    """Of one check in one run."""

    group: str
    name: str
    seed: int
    check: str
    steps: int | None  # Until it caught the fault.
    blames_wrongly: bool


def _cell(results: list[Result]) -> str:
    steps = [result.steps for result in results if result.steps is not None]
    median = f" ({statistics.median_low(steps)})" if steps else ""
    return f"{len(steps)}/{len(results)}{median}" if results else ""


def _of(results: Iterable[Result], group: str | None, check: str) -> list[Result]:
    return [r for r in results if group in (None, r.group) and r.check == check]


def _groups(results: list[Result]) -> list[str]:
    return [group for group in dict.fromkeys(r.group for r in results) if group != "healthy"]


def table(results: list[Result]) -> str:
    """Runs caught of runs made, and the median steps from the start of the fault."""
    checks = [check for check in CHECKS if _of(results, None, check)]
    rows = [["fault", *checks], ["---"] * (len(checks) + 1)]
    rows += [[g, *(_cell(_of(results, g, check)) for check in checks)] for g in _groups(results)]
    runs = [_of(results, None, check) for check in checks]
    rows.append(
        [
            "**runs with a wrong blame**",
            *(f"{sum(r.blames_wrongly for r in of)}/{len(of)}" for of in runs),
        ]
    )
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def misses(results: list[Result]) -> str:
    missed = (
        r for r in results if r.check == "recompute" and r.steps is None and r.group != "healthy"
    )
    return "".join(f"recompute missed: {r.group}: {r.name} (seed {r.seed})\n" for r in missed)


def plot(results: list[Result], group: str, most_steps: int, path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    # Safe for colour-blind readers. sdcwatch's four checks have solid lines.
    colours = ["#0072B2", "#009E73", "#000000", "#999999"]
    colours += ["#E69F00", "#CC79A7", "#D55E00", "#999999", "#000000"]
    for index, check in enumerate(CHECKS):
        if not (runs := _of(results, group, check)):
            continue
        caught = [
            sum(r.steps is not None and r.steps <= step for r in runs) for step in range(most_steps)
        ]
        axes.plot(
            [100 * count / len(runs) for count in caught],
            "-" if index < 4 else "--",
            color=colours[index],
            label=check,
        )
    axes.set(
        title=f"A sticky fault in {group} of one rank",
        xlabel="steps since the fault began",
        ylabel="runs caught (%)",
    )
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
