"""What is known of a tensor's past, passed on from each op's inputs to its results."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from ipy_torchenv.core.facts import Code
from ipy_torchenv.core.recording import Cut, Ids, Misfit, Origin

MOST_CUTS = 8


class Mark(NamedTuple):
    reach: Ids = frozenset()
    cuts: tuple[Cut, ...] = ()
    misfits: tuple[Misfit, ...] = ()
    origin: Origin | None = None  # if it is not finite
    squash: tuple[str, Code | None] | None = None  # if it is the result of a softmax or sigmoid


BLANK = Mark()


class Marks:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[torch.Tensor], Mark]] = {}

    def of(self, tensor: torch.Tensor) -> Mark:
        mark = entry[1] if (entry := self._by_id.get(id(tensor))) else BLANK
        if not tensor.requires_grad:
            return mark._replace(reach=BLANK.reach) if mark.reach else mark
        if tensor.is_leaf:
            return Mark(frozenset([id(tensor)]), mark.cuts)
        if mark.cuts and not mark.reach:  # a custom Function has given it a graph again
            return mark._replace(reach=BLANK.reach.union(*(cut.leaves for cut in mark.cuts)), cuts=())
        return mark

    def put(self, tensor: torch.Tensor, mark: Mark) -> None:
        """Never for a parameter, which a weak reference would keep from being swapped."""
        key, table = id(tensor), self._by_id
        if mark == BLANK:
            table.pop(key, None)
        elif not isinstance(tensor, torch.nn.Parameter):
            table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), mark

    def clear(self) -> None:
        self._by_id.clear()


def merged(marks: Sequence[Mark]) -> Mark:
    """Without what holds for one tensor only."""
    if len(marks) == 1:
        return Mark(*marks[0][:3])
    reach = BLANK.reach.union(*[mark.reach for mark in marks])
    if not any([mark.cuts or mark.misfits for mark in marks]):  # noqa: C419  (this runs for most ops)
        return Mark(reach)
    misfits = tuple(dict.fromkeys(each for mark in marks for each in mark.misfits))[:MOST_CUTS]
    return Mark(reach, joined(cut for mark in marks for cut in mark.cuts), misfits)


def joined(cuts: Iterable[Cut]) -> tuple[Cut, ...]:
    """One for each line, and one for all that ran with gradients off."""
    found: dict[object, Cut] = {}
    for cut in cuts:
        key = cut.grad_was_off or (cut.code, cut.op)
        found[key] = cut if key not in found else found[key]._replace(leaves=found[key].leaves | cut.leaves)
    return tuple(found.values())[-MOST_CUTS:]
