"""Finds the tensor through which a backward pass runs into a graph that an earlier one has been through."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Literal, NamedTuple

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.events import Backward
from ipy_torchenv.core.facts import Module, Tensor
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site

_SURELY_NEW = vocabulary.VIEWS | vocabulary.SAVES_OUTPUT | vocabulary.words("add sub mul div matmul pow clone")


class Shared(NamedTuple):
    how: Literal["same loss", "carried", "computed once", "two losses"]
    value: Value
    earlier: Backward

    @property
    def name(self) -> str:
        outer = [binding for binding in self.value.bindings if binding.holder is None]
        own = [binding for binding in outer if binding.context.function == self.earlier.call.context.function]
        attributes = [binding for binding in self.value.bindings if binding.holder]
        if attributes and attributes[0].holder and attributes[0].holder.thing:
            return attributes[0].holder.thing.name + attributes[0].step
        return (own or outer)[0].name if outer else self.value.label

    @property
    def site(self) -> Site:
        named = [binding for binding in self.value.bindings if binding.name == self.name or binding.holder]
        return named[0].site if named else self.value.site


def graph_behind(loss: Value) -> Iterator[Value]:
    """The computed values that a backward from `loss` passes through."""
    upstream = loss.ancestry(lambda value: bool(value.reach) and not value.is_module and not value.declared)
    return (value for value in upstream if value.reach and not value.is_module and not value.declared)


def uses_weights(value: Value, bits: int = -1) -> bool:
    """Whether it is computed straight from a layer or a leaf, rather than from other results."""

    def is_weight(source: Value) -> bool:
        while source.kind in (Kind.PART, Kind.EACH) and not source.thing:
            source = source.inputs[0]
        is_live = isinstance(source.thing, Module) or (isinstance(source.thing, Tensor) and source.thing.trainable)
        return is_live or source.is_module or bool(source.declared) or source.op in ("parameters", "children")

    return vocabulary.computes(value) and any(source.reach & bits and is_weight(source) for source in value.inputs)


def is_intermediate(value: Value) -> bool:
    """Whether the source alone shows it to be a result with a graph. An unknown call might hand back a leaf."""
    first = value.inputs[0] if value.inputs else None
    if first is None or not value.reach or value.declared:
        return False
    if value.kind is Kind.PART:
        return value.op[0] == "[" and isinstance(first.thing, Tensor)
    if value.kind is Kind.APPLY:
        return vocabulary.is_trainable_layer(value.op)
    return value.kind is Kind.OP and value.op in _SURELY_NEW


def find_shared(loss: Value, earlier: list[Backward]) -> Shared | None:
    mine = list(graph_behind(loss))
    for backward in reversed(earlier):
        if backward.loss is loss:
            return Shared("same loss", loss, backward)
        theirs = {value for value in graph_behind(backward.loss) if vocabulary.computes(value)}
        if common := [value for value in mine if value in theirs]:
            entry = _entry(mine, common, backward)
            return Shared(_how(entry, loss, backward), entry, backward)
    return None


def _entry(mine: list[Value], common: list[Value], backward: Backward) -> Value:
    """Of the old values that lead into the shared part, the one with a name that is nearest to the new loss."""
    leads_there = set(common)
    for value in sorted(mine, key=lambda value: value.order):
        if leads_there.intersection(value.inputs):
            leads_there.add(value)
    old = [value for value in mine[1:] if value in leads_there and value.order < backward.order]
    lists = [each for value in mine for each in value.inputs if each.bindings and not each.exact]
    candidates = common if mine[0].order < backward.order else old
    tensors = [value for value in candidates if not value.path.startswith(("torch.utils.data", "torch.distributions"))]
    in_old_list = [value for value in tensors if any(value in (each.items or []) for each in lists)]
    return next((value for value in tensors if value.bindings or value in in_old_list), (candidates or common)[0])


def _how(entry: Value, loss: Value, backward: Backward) -> Literal["carried", "computed once", "two losses"]:
    then, now = backward.call.context, loss.context
    if entry.context.run == then.run and entry.context.loops[: len(then.loops)] == then.loops:
        return "two losses" if now.loops[: len(then.loops)] == then.loops and now.run == then.run else "carried"
    return "computed once" if loss.order > backward.order else "two losses"
