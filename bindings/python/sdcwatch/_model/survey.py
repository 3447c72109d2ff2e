"""Walks a model and works out its `Layout`, asking each framework's adapter about its parts."""

import weakref
from collections.abc import Iterator

from torch import nn

from .._C import TensorRef
from .._frameworks import FRAMEWORKS
from .layout import Layout, Rule, Weight
from .wrappers import children, unwrap, wrapped_key


def survey(model: nn.Module, unwrapped_rule: Rule, prefix: str = "") -> Layout:
    """`unwrapped_rule` is for the weights that no framework manages."""
    layout = Layout(layers=[prefix + name for name in _layers(model)])
    seen: set[int] = set()  # A shared module or weight is listed under its first name.

    def unwrapped(weight: Weight, parameter: nn.Parameter) -> Weight:
        layout.is_unwrapped = True
        return unwrapped_rule(weight, parameter)

    found = (framework.tensor_rules(model, layout) for framework in FRAMEWORKS)
    own_rules, default = next(filter(None, found), None) or ({}, unwrapped)

    def visit(module: nn.Module, name: str, outer: Rule) -> None:
        if id(module) in seen:
            return
        seen.add(id(module))
        layout.modules.setdefault(name, weakref.ref(module))
        prefix = f"{name}." if name else ""
        rules = (f.module_rule(module, prefix, layout, outer is default) for f in FRAMEWORKS)
        rule = next(filter(None, rules), outer)
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                source = TensorRef(module, "_parameters", key)
                weight = Weight(prefix + key, source, gradient=source)
                layout.weights.append(own_rules.get((id(module), key), rule)(weight, parameter))
        inner = wrapped_key(module)
        for key, child in children(module):
            visit(child, name if key == inner else prefix + key, rule)

    visit(model, prefix.rstrip("."), default)
    return layout


def _is_container(module: nn.Module) -> bool:
    return isinstance(unwrap(module), nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _layers(module: nn.Module) -> Iterator[str]:
    """The members of the outermost containers, and the modules with weights beside those."""
    for key, child in children(unwrap(module)):
        if isinstance(child, nn.ParameterList | nn.ParameterDict):
            continue  # It is never called, and so has no output.
        if isinstance(child, nn.ModuleList | nn.ModuleDict) or (
            not _is_container(module) and any(map(_is_container, child.modules()))
        ):
            yield from (f"{key}.{name}" for name in _layers(child))
        # Under FSDP1, a weight may be a plain attribute: a view of the flat parameter.
        elif any(part._parameters or "weight" in vars(part) for part in child.modules()):
            yield key
