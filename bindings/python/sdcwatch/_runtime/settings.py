"""Hands a watcher's arguments to the extension's table of settings. A variable overrides each."""

import contextlib
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, TypedDict

import torch.distributed as dist

from .. import _C
from .._C import ConfigError


class Options(TypedDict, total=False):
    """The keyword arguments of `watch`, for type checkers. docs/pytorch.md describes them."""

    out: str | os.PathLike[str]
    budget: float
    verify: float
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


is_disabled = _C.is_disabled


def in_job() -> bool:
    """Whether torch.distributed has been set up."""
    return dist.is_available() and dist.is_initialized()


@dataclass(frozen=True)
class CaptureSettings:
    """The settings of docs/replay.md."""

    folder: Path
    in_full: bool  # Otherwise digests alone.
    context_steps: int
    context_bytes: int
    job_bytes: int
    step: int | None
    rank: int | None

    @staticmethod
    def of(config: _C.Config) -> "CaptureSettings":
        return CaptureSettings(
            folder=Path(os.fsdecode(config.out), "captures"),
            in_full=config.captures_tensors,
            context_steps=config.context_steps,
            context_bytes=config.context_bytes,
            job_bytes=config.job_capture_bytes,
            step=config.capture_step,
            rank=config.capture_rank,
        )


@dataclass(frozen=True)
class Settings:
    """What a watcher runs with."""

    config: _C.Config
    first_step_given: bool
    on_proof: Callable[[_C.Proof], object] | None
    activations: bool | list[str]  # True for the layers that a model is found to have.
    replicas: bool
    state_bytes_per_step: int | None
    captures: CaptureSettings | None

    @staticmethod
    def read(options: Mapping[str, Any], is_automatic: bool = False) -> "Settings":
        """Raises `ConfigError` for an unknown name or a bad value, in either place.

        A job that is watched automatically would go on unwatched, so there an unknown variable
        costs only a warning.
        """
        for name in options:
            _C.require_setting(name)
        try:
            _C.require_known_variables()
        except ConfigError as error:
            if not is_automatic:
                raise
            print(f"sdcwatch: warning: passing over an {error}\n", end="", file=sys.stderr)

        config = _C.Config()
        for name, value in options.items():
            if value is not None:
                _assign(config, name, value)
        if in_job():
            config.rank, config.world_size = dist.get_rank(), dist.get_world_size()
        config.complete()
        if config.store_url and find_spec("boto3") is None:
            raise ConfigError("evidence in an object store needs boto3; pip install boto3")
        action = options.get("on_fault")
        patterns = config.activations
        return Settings(
            config=config,
            first_step_given=options.get("first_step") is not None
            or bool(os.environ.get("SDCWATCH_FIRST_STEP", "").strip()),
            on_proof=action if callable(action) else None,
            activations=patterns is None or [p.strip() for p in patterns if p.strip()] or False,
            replicas=config.replicas,
            state_bytes_per_step=config.state_bytes_per_step,
            captures=CaptureSettings.of(config) if config.captures else None,
        )


def _assign(config: _C.Config, name: str, value: Any) -> None:
    """The table reads text. These three arguments can also be what no text could stand for."""
    if name == "on_fault" and value not in ("log", "stop"):
        if not callable(value):
            raise ConfigError(f'on_fault must be "log", "stop" or a function, but is {value!r}')
    elif name == "activations" and not isinstance(value, str) and value not in (0, 1):
        if not isinstance(value, list | tuple) or not all(isinstance(p, str) for p in value):
            wanted = "1, 0 or patterns of module names"
            raise ConfigError(f"activations must be {wanted}, but is {value!r}")
        config.activations = list(value)
    elif name == "out" and not isinstance(value, str | bytes | os.PathLike):
        raise ConfigError(f"out must be a path, but is {value!r}")
    else:
        config.assign(name, os.fsencode(value if name == "out" else _as_text(value)), repr(value))


def _as_text(value: Any) -> str:
    """A number may come as a tensor or from NumPy, as the step in a checkpoint often does."""
    with contextlib.suppress(AttributeError, RuntimeError, ValueError):
        value = value.item()
    return str(int(value) if isinstance(value, bool) else value)
