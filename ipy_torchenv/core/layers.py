"""What a value is when a layer and a function would do the same."""

from __future__ import annotations

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Module
from ipy_torchenv.core.flow import Kind, Value

SAME_NUMBERS = vocabulary.words("clone contiguous float double half to type_as cpu cuda Identity")


def last_layer(module: Module) -> Module:
    while module.type_name == "Sequential" and module.children:
        module = [*module.children.values()][-1]
    return module


def kind_of(value: Value) -> str:
    """`softmax` for the function, `Softmax` for the layer, also at the end of a Sequential."""
    return last_layer(value.layer).type_name if value.layer else value.op


def function_of(value: Value) -> str:
    """`softmax` for the function and for the layer."""
    return vocabulary.as_function(kind_of(value))


def model_of(layer: Module) -> Module:
    return [owner for owner in layer.lineage() if isinstance(owner, Module)][-1]


def operands_of(value: Value) -> list[Value]:
    """The positional arguments, with a method's receiver first."""
    is_method = value.kind is Kind.OP and not value.path and value.layer is None
    if is_method and not value.arguments and not value.keywords:
        return list(value.inputs)  # an operator, or a method without arguments
    named = [value.keywords[name] for name in ("input", "logits", "target") if name in value.keywords]
    return [*value.inputs[: int(is_method)], *value.arguments, *named]


def method_of(value: Value) -> str:
    """`Net.forward`, if it was made in a method."""
    function, unit = value.context.function, value.site.unit
    owner = unit.class_around(value.site.node.lineno) if function else None
    return f"{owner}.{function}" if owner else function
