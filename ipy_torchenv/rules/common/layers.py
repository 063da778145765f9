"""What a value of the replay is when a layer and a function would do the same."""

from __future__ import annotations

from ipy_torchenv.core.facts import Module
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.vocabulary import words

SAME_NUMBERS = words("clone contiguous float double half to type_as cpu cuda Identity")


def layer_of(value: Value) -> Module | None:
    """The live layer that was called; for `nn.Sequential`, the whole of it."""
    if not value.inputs or value.kind not in (Kind.APPLY, Kind.OP):
        return None
    first = value.inputs[0].thing
    called = first if value.kind is Kind.APPLY else first and not value.path and first.members.get(f".{value.op}")
    if value.kind is Kind.OP and value.op == "forward":
        called = first
    return called if isinstance(called, Module) else None


def last_layer(module: Module) -> Module:
    while module.type_name == "Sequential" and module.children:
        module = [*module.children.values()][-1]
    return module


def kind_of(value: Value) -> str:
    """`softmax` for the function, `Softmax` for the layer, also at the end of a Sequential."""
    layer = layer_of(value)
    return last_layer(layer).type_name if layer else value.op


def operands_of(value: Value) -> list[Value]:
    """The positional arguments, with a method's receiver first."""
    is_method = value.kind is Kind.OP and not value.path and layer_of(value) is None
    if is_method and not value.arguments and not value.keywords:
        return list(value.inputs)  # an operator, or a method without arguments
    named = [value.keywords[name] for name in ("input", "logits", "target") if name in value.keywords]
    return [*value.inputs[: int(is_method)], *value.arguments, *named]


def method_of(value: Value) -> str:
    """`Net.forward`, if it was made in a method."""
    function, unit = value.context.function, value.site.unit
    owner = unit.class_around(value.site.node.lineno) if function else None
    return f"{owner}.{function}" if owner else function
