"""Works out a model's names, and which ranks hold what, from the wrappers and tensors in it."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._C import TensorRef
from .._frameworks import deepspeed, megatron
from .._torch.patching import is_a
from .layout import FlatGradient, Rule, Weight
from .ranks import ALONE, Ranks, of_grid, of_group, of_mesh

# The attributes under which wrappers keep a model. They are no part of its names.
_WRAPPED = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")


@dataclass
class Layout:
    modules: dict[str, weakref.ref[nn.Module]] = field(
        default_factory=dict
    )  # The outermost of each name.
    layers: list[str] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    flat_gradients: list[FlatGradient] = field(default_factory=list)
    ddps: list[weakref.ref[DistributedDataParallel]] = field(default_factory=list)
    model_parallel: Ranks = ALONE  # They compute each call between them, as in tensor parallelism.
    is_unwrapped: bool = False  # Some weights are under no wrapper that says where they are.

    def peers_of(self, module: str) -> Ranks:
        """The ranks that run the same module."""
        prefix = f"{module}." if module else ""
        parts: list[FlatGradient | Weight] = [*self.flat_gradients, *self.weights]
        shared = [w for w in parts if not w.peers.is_alone]
        inside = (w for w in shared if w.name.startswith(prefix))
        return next(inside, shared[0]).peers if shared else ALONE


def lay_out(model: nn.Module, unwrapped_ranks: Ranks, prefix: str = "") -> Layout:
    """`bare` is taken to hold the weights of which nothing else says where they are."""
    survey = _Survey(model, unwrapped_ranks)
    survey.visit(model, prefix.rstrip("."), survey.unwrapped)
    survey.layout.layers = [prefix + name for name in _layers(model)]
    return survey.layout


def _inner_key(module: nn.Module) -> str | None:
    if isinstance(module, DistributedDataParallel | nn.DataParallel):
        return "module"
    if deepspeed.is_engine(module) or megatron.is_wrapper(module):
        return "module"
    return next((key for key in _WRAPPED if key in module._modules), None)


def unwrap(module: nn.Module) -> nn.Module:
    while (key := _inner_key(module)) and (inner := module._modules.get(key)) is not None:
        module = inner
    return module


def walk(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """A wrapper and what it wraps have the same name."""
    yield name, module
    inner = _inner_key(module)
    for key, child in _children(module):
        yield from walk(child, name if key == inner else f"{name}.{key}".lstrip("."))


def is_compiled(module: nn.Module) -> bool:
    """Whether a compiled wrapper hides the calls of the model inside."""
    while (key := _inner_key(module)) and (inner := module._modules.get(key)) is not None:
        if key == "_orig_mod" or vars(module).get("_compiled_call_impl") is not None:
            return True
        module = inner
    return False


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return ((key, child) for key, child in module._modules.items() if child is not None)


def _is_stack(module: nn.Module) -> bool:
    return isinstance(unwrap(module), nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _layers(module: nn.Module) -> Iterator[str]:
    """The members of the outermost stacks, and the modules with weights that stand beside those."""
    for key, child in _children(unwrap(module)):
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            not _is_stack(module) and any(map(_is_stack, child.modules()))
        ):
            yield from (f"{key}.{name}" for name in _layers(child))
        elif any(m._parameters or "weight" in vars(m) for m in child.modules()):  # Or FSDP1's view.
            yield key


class _Survey:
    def __init__(self, model: nn.Module, unwrapped_ranks: Ranks) -> None:
        self.layout = Layout()
        self._unwrapped_ranks = unwrapped_ranks
        self._seen: set[int] = set()
        self._of_mesh: Callable[..., Ranks] = functools.cache(of_mesh)
        self._fully_sharded = {
            (id(p._module_info.module), p._module_info.param_name): p
            for module in model.modules()
            for p in fsdp2_parameters(module)
        }
        weights: Iterator[Any] = model.parameters()
        self._tensor_parallel_mesh = next((p.device_mesh for p in weights if _is_dtensor(p)), None)

    def visit(self, module: nn.Module, name: str, rule: Rule) -> None:
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        self.layout.modules.setdefault(name, weakref.ref(module))
        prefix = f"{name}." if name else ""
        rule = self._rule_inside(module, prefix, rule)
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in self._seen:
                self._seen.add(id(parameter))
                source = TensorRef(module, "_parameters", key)
                weight = Weight(prefix + key, source, gradient=source)
                if sharded := self._fully_sharded.get((id(module), key)):
                    weight = self._fsdp2(weight, sharded)
                    self._note_split(sharded.sharded_param, sharded.mesh_info.mesh.ndim)
                elif _is_dtensor(parameter):
                    self._note_split(parameter, 0)
                    weight = self._dtensor(weight, parameter)
                else:
                    weight = rule(weight, parameter)
                self.layout.weights.append(weight)
        inner = _inner_key(module)
        for key, child in _children(module):
            self.visit(child, name if key == inner else prefix + key, rule)

    def _rule_inside(self, module: Any, prefix: str, outer: Rule) -> Rule:
        if isinstance(module, DistributedDataParallel):
            self.layout.ddps.append(weakref.ref(module))
            return _ddp(module)
        if is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel"):
            return self._fsdp1(module, prefix)
        if deepspeed.is_engine(module):
            return deepspeed.rule(module)
        if outer == self.unwrapped and megatron.is_model(module):
            self.layout.model_parallel = megatron.model_parallel(module)
            return megatron.rule(module)
        return outer

    def _note_split(self, weight: Any, data_dims: int) -> None:
        """FSDP's dimensions of a mesh come first."""
        ranks = self._of_mesh(weight.device_mesh, tuple(range(data_dims, weight.device_mesh.ndim)))
        self.layout.model_parallel = max(
            self.layout.model_parallel, ranks, key=lambda r: len(r.members or ())
        )

    def unwrapped(self, weight: Weight, _parameter: nn.Parameter) -> Weight:
        if self._fully_sharded:  # FSDP was told to leave it alone.
            return weight
        if self._tensor_parallel_mesh is not None:
            ranks = self._of_mesh(self._tensor_parallel_mesh)
            return replace(weight, peers=ranks, copies=ranks)
        self.layout.is_unwrapped = True
        return replace(weight, peers=self._unwrapped_ranks, copies=self._unwrapped_ranks)

    def _dtensor(self, weight: Weight, tensor: Any) -> Weight:
        dims = tuple(i for i, placement in enumerate(tensor.placements) if placement.is_replicate())
        copies = self._of_mesh(tensor.device_mesh, dims)
        return replace(weight, peers=copies, copies=copies)

    def _fsdp2(self, weight: Weight, managed: Any) -> Weight:
        """The module holds the shard and the gathered parameter by turns."""
        return replace(
            self._dtensor(weight, managed.sharded_param),
            source=TensorRef(managed, "sharded_param"),
            gradient=TensorRef(managed, "_unsharded_param"),
            peers=self._of_mesh(managed.mesh_info.mesh),
        )

    def _fsdp1(self, module: Any, prefix: str) -> Rule:
        shards, across = module.process_group, getattr(module, "_inter_node_pg", None)
        peers = of_group(shards) if across is None else of_grid(shards, across)
        copies = peers if module.sharding_strategy.name == "NO_SHARD" else of_group(across)
        if (handle := module._handle) is not None:
            flat = handle.flat_param
            names = (_without_wrappers(prefix + name) for name in flat._fqns)
            padding = zip(flat._is_padding_mask, flat._numels_with_padding, strict=True)
            segments = [("" if is_padding else next(names), size) for is_padding, size in padding]
            self.layout.flat_gradients.append(
                FlatGradient(
                    prefix + "_flat_param", TensorRef(handle, "flat_param"), segments, peers
                )
            )
        ignored = {id(parameter) for parameter in module._ignored_params}

        def rule(weight: Weight, parameter: nn.Parameter) -> Weight:
            if id(parameter) in ignored:
                return weight
            return replace(weight, gradient=None, peers=peers, copies=copies)

        return rule


def _ddp(module: DistributedDataParallel) -> Rule:
    ranks = of_group(module.process_group)
    ignored = {
        id(p) for name, p in module.module.named_parameters() if name in module.parameters_to_ignore
    }
    # Post-local SGD, for one, lets the replicas part between averagings.
    hooks = [getattr(hook, "__name__", "") for hook, _ in getattr(module, "_comm_hooks", ())]
    copies = ALONE if "post_localSGD_hook" in hooks else ranks

    def rule(weight: Weight, parameter: nn.Parameter) -> Weight:
        if id(parameter) in ignored:
            return weight
        return replace(weight, peers=ranks, copies=copies, same_gradient=True)

    return rule


def _is_dtensor(value: object) -> bool:
    return is_a(value, "torch.distributed.tensor", "DTensor")


def fsdp2_parameters(module: Any) -> Iterator[Any]:
    if is_a(module, "torch.distributed.fsdp", "FSDPModule"):
        state = vars(module._get_fsdp_state())
        for group in state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]:
            yield from group.fsdp_params if group else ()


def _without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)
