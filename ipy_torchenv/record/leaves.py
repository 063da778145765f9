"""Numbers the leaves, so that the log can tell them again without holding them.

An id will not do, since a new model is often built at the addresses of the last. A weak reference would make
`swap_tensors` fail. So the tensor's own `__dict__`, nearly always empty, is held instead: its id cannot be reused, and
once nothing else refers to it the tensor is gone.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

import torch

from ipy_torchenv.core.logged import Leaves
from ipy_torchenv.probe import tensors

_ATOMS = (bool, int, float, str, type(None))


class LeafNumbers:
    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int], int] = {}  # by the ids of a tensor and of its `__dict__`
        self._held: dict[tuple[int, int], dict[str, Any]] = {}
        self._sets: dict[Leaves, Leaves] = {}
        self._last = 0
        self._next_sweep = 1024

    def of(self, leaf: torch.Tensor) -> int:
        attributes = tensors.instance_dict(leaf)
        key = id(leaf), id(attributes)
        if (number := self._numbers.get(key)) is None:
            number = self._numbers[key] = self._last = self._last + 1
            if _is_harmless(attributes):
                self._held[key] = attributes
        return number

    def shared(self, numbers: Iterable[int]) -> Leaves:
        """One object for equal sets, as every cell that trains a model has the same."""
        if len(self._held) > self._next_sweep:
            self.forget_the_dead()
        leaves = frozenset(numbers)
        return self._sets.setdefault(leaves, leaves)

    def identities(self) -> dict[int, int]:
        self.forget_the_dead()
        return {number: identity for (identity, _), number in self._numbers.items()}

    def alive(self, leaves: Leaves) -> Leaves:
        return leaves.intersection(self._numbers.values())

    def forget_the_dead(self) -> None:
        unowned = _references({(0, 0): {}}, (0, 0))
        dead = [key for key in self._held if _references(self._held, key) <= unowned]
        for key in dead:
            del self._numbers[key], self._held[key]
        if dead:
            living = set(self._numbers.values())
            self._sets = {leaves: leaves for leaves in self._sets if leaves <= living}
        self._next_sweep = 2 * len(self._held) + 1024

    def let_go_of_attributes(self) -> None:
        """A `__dict__` that has come to hold objects would keep them alive. Such a leaf is known by its ids alone."""
        if not all(map(_is_harmless, filter(None, self._held.values()))):
            self.forget_the_dead()
            self._held = {key: attributes for key, attributes in self._held.items() if _is_harmless(attributes)}


def _is_harmless(attributes: dict[str, Any]) -> bool:
    return all(any(type(value) is atom for atom in _ATOMS) for value in list(attributes.values()))


def _references(table: dict[tuple[int, int], Any], key: tuple[int, int]) -> int:
    return sys.getrefcount(table[key])
