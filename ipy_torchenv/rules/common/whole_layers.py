"""Names whole layers, rather than each of their tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable

from ipy_torchenv.core.facts import Module, Tensor, Thing


def whole_layers(things: Iterable[Thing], is_alike: Callable[[Tensor], bool]) -> list[Thing]:
    """For each, the outermost layer that owns it and has only such parameters, or else the thing itself."""
    is_whole = functools.cache(lambda layer: all(map(is_alike, layer.all_parameters)))

    def outermost(thing: Thing) -> Thing:
        while (owner := _owner(thing)) and is_whole(owner):
            thing = owner
        return thing

    return list(dict.fromkeys(map(outermost, things)))


def covering(tensors: Collection[Tensor]) -> list[Thing]:
    """The fewest named things that have these parameters and no other."""
    return [thing for thing in whole_layers(tensors, set(tensors).__contains__) if thing.name]


def _owner(thing: Thing) -> Module | None:
    """The module in whose `parameters()` it counts."""
    parent = thing.parent
    if isinstance(parent, Module) and thing not in parent.plain.values() and thing not in parent.buffers.values():
        return parent
    return None
