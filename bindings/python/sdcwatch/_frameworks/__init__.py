"""One adapter for each training framework, with all that sdcwatch knows of its internals.

To add a framework, subclass `base.Framework` in a new file, and list an instance below. An adapter
must not import its framework, which the job may not have: `lookup` and `is_instance` find what the
job has imported.
"""

from .base import Framework
from .ddp import Ddp
from .deepspeed import DeepSpeed
from .dtensor import DTensors
from .fsdp import Fsdp
from .megatron import Megatron
from .megatron_fsdp import MegatronFsdp
from .pipelining import Pipelining
from .ray import Ray
from .trainers import Lightning, Torchtitan, Transformers

# Where two have a rule for a weight, the earlier wins: FSDP2's parameters are DTensors too.
FRAMEWORKS: tuple[Framework, ...] = (
    Ddp(),
    Fsdp(),
    MegatronFsdp(),
    DTensors(),
    Pipelining(),
    DeepSpeed(),
    Megatron(),
    Transformers(),
    Lightning(),
    Torchtitan(),
    Ray(),
)
