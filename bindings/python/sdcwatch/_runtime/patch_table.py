"""The one table of all that sdcwatch patches in other libraries. See Note [Patches].

Other hooks are no entries here. `_sdcwatch_boot` and `_sdcwatch_loads` wrap functions before any
watcher exists, and `module_hooks` replaces a class attribute that is no function.
"""

from .._frameworks import FRAMEWORKS
from .._kernels import functions, inductor, triton
from .._torch import (
    amp,
    c10d,
    cuda_graphs,
    internals,
    lineage,
    module_hooks,
    optimizer_hooks,
    savers,
)

# These outlast the watcher of a job that has been stopped, since scripts save on their way out.
SAVERS = (*savers.SAVERS, *(patch for framework in FRAMEWORKS for patch in framework.savers))

PATCHES = (
    *amp.PATCHES,
    *c10d.PATCHES,
    *cuda_graphs.PATCHES,
    *functions.PATCHES,
    *inductor.PATCHES,
    *internals.PATCHES,
    *lineage.PATCHES,
    *module_hooks.PATCHES,
    *optimizer_hooks.PATCHES,
    *triton.PATCHES,
    *(patch for framework in FRAMEWORKS for patch in framework.patches),
    *SAVERS,
)
