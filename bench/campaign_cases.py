"""The faults of the campaign. Only the faulty rank reads a case's fault, and no check does."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sdcwatch import faults

STICKY = "1 in 10 GEMMs"
_EVERY_ELEMENT = {"spread": "periodic", "period": 1, "fixed": True}
REPEATABLE: dict[str, dict[str, Any]] = {
    "large outputs scaled": {"effect": "scale", "trigger": "size", **_EVERY_ELEMENT},
    "a stuck bit in fixed lanes": {"effect": "stuck_bit", "spread": "periodic", "fixed": True},
    "one exponent": {"trigger": "exponent", **_EVERY_ELEMENT},
    "one mantissa pattern": {"trigger": "mantissa", **_EVERY_ELEMENT},
    "a last bit in one place": {"fixed": True},
}


@dataclass(frozen=True)
class Case:
    group: str
    name: str
    seed: int  # It also picks the type, the faulty rank and the data.
    site: str | None  # Or "weight", for one at rest.
    fault: dict[str, Any] = field(default_factory=dict)
    verify: float | None = None  # If not the default.
    repeat: int = 0  # How many runs of the same fault come before it.
    with_rivals: bool = True  # Else only the default watcher and the cheap baselines run.


def training_cases(seeds: int) -> Iterator[Case]:
    number = 1000  # Tests and tuning use small seeds.
    for group, name, site, fault, repeats, with_rivals in _kinds(seeds):
        for repeat in range(repeats):
            number += 1
            verify = 1.0 if group.endswith("verify=1") else None
            yield Case(
                group,
                name,
                number,
                site,
                fault,
                verify,
                repeat,
                number % 2 == 1 and repeat < 2 * with_rivals,
            )


def _kinds(seeds: int) -> Iterator[tuple[str, str, str | None, dict[str, Any], int, int]]:
    """Each with how many runs it has, and how many the rivals get of those in bf16."""
    yield "healthy", "", None, {}, 2 * seeds, 2
    for index, effect in enumerate(faults.EFFECTS):
        for turn, spread in enumerate(faults.SPREADS):
            sticky = {"effect": effect, "spread": spread, "rate": 0.1}
            yield STICKY, f"{effect}, {spread}", "gemm", sticky, seeds, int(turn == index % 3)
        yield "one GEMM, once, verify=1", effect, "gemm", _once(effect, 7 * index), 2, 1
    for name, fault in REPEATABLE.items():
        yield "repeats on the same data", name, "gemm", fault, seeds, 1
    for rate in (1, 0.01, 0.001):
        yield f"a last bit in {rate:.1%} of GEMMs", "", "gemm", {"rate": rate}, seeds, 1
    yield "a last bit at a rising rate", "", "gemm", {"rate": 0, "growth": 2e-5}, seeds, 1
    one_site = {"shape": (128, 256)}
    yield "a last bit in one layer's GEMM, always", "", "forward_gemm", one_site, seeds, 1
    yield "the same, in 1 of 10 calls", "", "forward_gemm", one_site | {"rate": 0.1}, seeds, 1
    for site in ("attention", "normalization", "activation"):
        yield "a last bit in attention, a norm or an activation, always", site, site, {}, 2, 1
    for site in ("optimizer", "weight", "collective"):
        once = _once("high_mantissa_bit", 0)
        if site == "weight":
            once = {"effect": once["effect"]}
        yield "once in an update, a weight or a collective", site, site, once, 2, 1


def _once(effect: str, skipped_calls: int) -> dict[str, Any]:
    # One stuck bit is right half the time.
    spread = "periodic" if effect == "stuck_bit" else "one"
    return {"effect": effect, "spread": spread, "max_strikes": 1, "skipped_calls": skipped_calls}
