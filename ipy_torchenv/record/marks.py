"""Remembers for each tensor the op that made it, without keeping the tensor alive."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ipy_torchenv.core.seen import SeenOp, SeenOrigin


class Mark(NamedTuple):
    op: SeenOp | None = None  # None for data, which has nothing to do with a graph
    origin: SeenOrigin | None = None  # if it is not finite


BLANK = Mark()


class Marks:
    def __init__(self) -> None:
        self._by_id: dict[int, tuple[weakref.ref[torch.Tensor], Mark]] = {}

    def of(self, tensor: torch.Tensor) -> Mark:
        entry = self._by_id.get(id(tensor))
        return entry[1] if entry else BLANK

    def put(self, tensor: torch.Tensor, mark: Mark) -> None:
        """Never for a parameter, which a weak reference would keep from being swapped."""
        key, table = id(tensor), self._by_id
        if mark == BLANK:
            table.pop(key, None)
        elif not isinstance(tensor, torch.nn.Parameter):
            table[key] = weakref.ref(tensor, lambda _: table.pop(key, None)), mark

    def __iter__(self) -> Iterator[Mark]:
        return (mark for _, mark in list(self._by_id.values()))

    def clear(self) -> None:
        self._by_id.clear()
