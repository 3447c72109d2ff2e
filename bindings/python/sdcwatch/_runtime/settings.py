"""Reads a watcher's settings from its arguments and the environment. A variable wins."""

import difflib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch.distributed as dist

from .. import _C
from .._C import ConfigError


class Options(TypedDict, total=False):
    """The keyword arguments of `watch`. docs/pytorch.md describes them."""

    out: str | os.PathLike[str]
    budget: float
    verify: float
    checksums: float
    verify_bytes: int
    max_capture_bytes: int
    on_fault: Literal["log", "stop"] | Callable[[_C.Proof], object]
    activations: bool | str | list[str]
    replicas: bool
    state_bytes_per_step: int
    captures: bool | Literal["digests"]
    context_steps: int
    context_bytes: int
    job_capture_bytes: int
    capture_step: int
    capture_rank: int
    first_step: int
    job_id: str
    node_id: str
    device_id: str
    loss_scaling: bool
    scan_bytes_per_step: int
    log_bytes_per_step: int
    max_log_bytes: int
    ring_records: int


_OPTIONS = list(Options.__annotations__)
_OWN = (
    "on_fault",
    "activations",
    "replicas",
    "state_bytes_per_step",
    "captures",
    "context_steps",
    "context_bytes",
    "job_capture_bytes",
    "capture_step",
    "capture_rank",
)
_VARIABLES = [
    f"SDCWATCH_{name.upper()}"
    for name in (*_OPTIONS, "auto", "disable", "attempt", "run_id", "step_collectives")
]
# The program reads these, and a site may set them for all its processes.
_VARIABLES += [f"SDCWATCH_{name}" for name in ("JOB_NAME", "SOFTWARE", "LEDGER", "FLEET_CONFIG")]
_VARIABLES += [f"SDCWATCH_{name}" for name in ("WEBHOOK", "RUNBOOKS", "NVML", "REDFISH_LOGIN")]
# Kubernetes sets these in every pod, for each service whose name starts with sdcwatch.
_SERVICE_LINK = re.compile(r"SDCWATCH_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)")
_SWITCH = {"1": True, "true": True, "yes": True, "on": True}
_SWITCH |= {"0": False, "false": False, "no": False, "off": False}


def is_disabled() -> bool:
    return _SWITCH.get(_variable("disable").lower() or "0", True)


def in_job() -> bool:
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class CaptureSettings:
    folder: Path
    in_full: bool  # Otherwise digests alone.
    context_steps: int
    context_bytes: int
    job_bytes: int
    step: int | None
    rank: int | None

    @staticmethod
    def read(own: Mapping[str, Any], out: bytes) -> "CaptureSettings | None":
        mode = "1" if own["captures"] is None else str(own["captures"]).lower()
        if mode != "digests" and mode not in _SWITCH:
            raise _refuse("captures", "1, 0 or digests", own["captures"])
        settings = CaptureSettings(
            folder=Path(os.fsdecode(out), "captures"),
            in_full=mode != "digests",
            context_steps=_number("context_steps", own["context_steps"]) or 3,
            context_bytes=_number("context_bytes", own["context_bytes"]) or 256 << 20,
            job_bytes=_number("job_capture_bytes", own["job_capture_bytes"]) or 64 << 30,
            step=_number("capture_step", own["capture_step"], least=0),
            rank=_number("capture_rank", own["capture_rank"], least=0),
        )
        return settings if _SWITCH.get(mode, True) else None


@dataclass(frozen=True)
class Settings:
    config: _C.Config
    first_step_given: bool
    on_proof: Callable[[_C.Proof], object] | None
    activations: bool | list[str]  # True for the layers that a model is found to have.
    replicas: bool
    state_bytes_per_step: int | None
    captures: CaptureSettings | None

    @staticmethod
    def read(options: Mapping[str, Any]) -> "Settings":
        _require_known("setting", options, _OPTIONS)
        ours = (name for name in os.environ if name.startswith("SDCWATCH_"))
        _require_known("variable", (n for n in ours if not _SERVICE_LINK.fullmatch(n)), _VARIABLES)

        config = _C.Config()
        for name, value in options.items():
            if name not in _OWN:
                _assign(config, name, value)
        if in_job():
            config.rank, config.world_size = dist.get_rank(), dist.get_world_size()
        action = options.get("on_fault", "log")
        if action not in ("log", "stop") and not callable(action):
            raise ConfigError(f'on_fault must be "log", "stop" or a function, but is {action!r}')
        config.stops = action == "stop"
        own = {name: _variable(name) or options.get(name) for name in _OWN}
        config = config.completed()
        captures = CaptureSettings.read(own, config.out)
        if captures is None or not captures.in_full:
            config.max_capture_bytes = 0  # Operands are training data too.
        return Settings(
            config=config,
            captures=captures,
            first_step_given="first_step" in options or bool(_variable("first_step")),
            on_proof=action if callable(action) else None,
            activations=_patterns(own["activations"]),
            replicas=_switch("replicas", own["replicas"]),
            state_bytes_per_step=_number("state_bytes_per_step", own["state_bytes_per_step"]),
        )


def _variable(name: str) -> str:
    return os.environ.get(f"SDCWATCH_{name.upper()}", "").strip()


def _require_known(what: str, names: Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            # Their common prefix would make all variables look alike.
            short = {k.removeprefix("SDCWATCH_").lower(): k for k in known}
            near = difflib.get_close_matches(
                name.removeprefix("SDCWATCH_").lower(), short, n=1, cutoff=0.5
            )
            hint = f"did you mean {short[near[0]]}?" if near else f"there are {', '.join(known)}"
            raise ConfigError(f"unknown {what} {name}; {hint}")


def _refuse(name: str, wanted: str, value: object) -> ConfigError:
    source = f"SDCWATCH_{name.upper()}" if _variable(name) else name
    return ConfigError(f"{source} must be {wanted}, but is {value!r}")


def _assign(config: _C.Config, name: str, value: Any) -> None:
    try:
        setattr(config, name, os.fsencode(value) if name == "out" else value)
    except TypeError:
        kinds = {
            str: "text",
            bool: "True or False",
            int: "a whole number from 0 up",
            float: "a share from 0 to 1",
        }
        wanted = kinds.get(Options.__annotations__[name], "a path")
        raise ConfigError(f"{name} must be {wanted}, but is {value!r}") from None


def _switch(name: str, value: object) -> bool:
    switch = True if value is None else _SWITCH.get(str(value).lower())
    if switch is None:
        raise _refuse(name, "1 or 0", value)
    return switch


def _number(name: str, value: object, least: int = 1) -> int | None:
    if value is None:
        return None
    if not re.fullmatch(r"[0-9]{1,18}", str(value)) or int(str(value)) < least:
        raise _refuse(name, f"a whole number from {least} up", value)
    return int(str(value))


def _patterns(value: object) -> bool | list[str]:
    if value is None or str(value).lower() in _SWITCH:
        return _switch("activations", value)
    patterns = value.split(",") if isinstance(value, str) else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise _refuse("activations", "1, 0 or patterns of module names", value)
    return [pattern.strip() for pattern in patterns if pattern.strip()] or False
