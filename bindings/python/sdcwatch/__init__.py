"""Names the GPU that silently corrupts a training job. docs/pytorch.md is the manual."""

# isort: off
from . import _torch_version  # noqa: F401  It must come before the extension.

# isort: on
from . import _C, faults
from ._C import ConfigError, Error, Proof, Summary
from ._clip import clip_grad_norm_
from ._divergence import replica_divergence
from ._scan import scan
from ._stop import Stopped
from ._table import to_numpy, to_pandas, to_tensorboard
from ._watcher import Watcher, watch

__version__: str = _C.version
__all__ = [
    "ConfigError",
    "Error",
    "Proof",
    "Stopped",
    "Summary",
    "Watcher",
    "clip_grad_norm_",
    "faults",
    "replica_divergence",
    "scan",
    "to_numpy",
    "to_pandas",
    "to_tensorboard",
    "watch",
]
