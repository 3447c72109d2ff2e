"""scikit-build-core's backend, which asks for a torch only if none is installed."""

from typing import Any

import find_torch
from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    build_wheel,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    torch = [] if find_torch.find() else ["torch"]
    return [*build.get_requires_for_build_wheel(config_settings), *torch]
