"""Names the GPU that silently corrupts a training job. docs/pytorch.md is the manual."""

# isort: off
from . import _extension  # noqa: F401

# isort: on
import _sdcwatch_loads

from . import _C, faults
from ._api.clip import clip_grad_norm_
from ._api.divergence import replica_divergence
from ._api.scan import scan
from ._api.tables import to_numpy, to_pandas, to_tensorboard
from ._api.verify import verify
from ._api.watch import Watcher, watch
from ._C import ConfigError, Error, Proof, Summary
from ._runtime.stop import Stopped

if not _C.is_disabled():
    _sdcwatch_loads.install()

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
    "verify",
    "watch",
]
