"""Lists the parts and tensors of models in flat tables, with no record of each. A part is a stretch of each table."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ipy_torchenv import torch_private
from ipy_torchenv.probe.classes import ClassView, ids_of
from ipy_torchenv.probe.objects import MOST_DEPTH, held_by_class

_ATOMS = ids_of(int, float, bool, str, type(None))
_LONGEST_SIZES = 8

Likeness = tuple[torch.device, torch.dtype, bool | None]  # the last is `requires_grad`, and None for a buffer


class Extra(NamedTuple):
    """Something on a module that the tables have no place for: an attribute, or a part that is unusual or shared."""

    place: int
    value: object
    depth: int


class Census:
    """A module's place is its number in the order of torch's `modules()`. Models are entered first, and then read."""

    def __init__(self, view_of: Callable[[type], ClassView | None]) -> None:
        self.places: dict[int, int] = {}  # by id
        self.modules: list[Module] = []
        self.extras: list[Extra] = []
        self._view_of = view_of
        self._classes: dict[int, tuple[ClassView | None, list[object]]] = {}
        self._bookkeeping = torch_private.module_bookkeeping()
        self._parents: list[int] = []
        self._training: list[bool] = []
        self._ends: dict[int, int] = {}  # for a module with parts, the place after its last
        self._starts: list[int] = []  # of each module's tensors
        self._tensors: list[Any] = []
        self._buffers: list[range] = []

    def enter(self, module: Module, depth: int, parent: int = -1) -> bool:
        """False if it has been entered before, or takes a closer look. This runs for each of 10,000 modules."""
        view, of_class = self._classes.get(id(type(module))) or self._learn(type(module))
        if view is None or depth > MOST_DEPTH or id(module) in self.places:
            return False
        attributes = view.attributes_uncopied(module)
        parameters, buffers, children = torch_private.module_tables(attributes) or (None, None, None)
        if not (type(parameters) is type(buffers) is dict and issubclass(type(children), dict)):
            return False
        tensors = self._tensors
        place = self.places[id(module)] = len(self.modules)
        self.modules.append(module)
        self._parents.append(parent)
        self._training.append(attributes.get("training") is not False)
        self._starts.append(len(tensors))
        tensors += parameters.values()
        if buffers:
            first = len(tensors)
            tensors += buffers.values()
            self._buffers.append(range(first, len(tensors)))
        others = [*map(attributes.get, attributes.keys() - self._bookkeeping)]
        if of_class or not _ATOMS.issuperset(map(id, map(type, others))):
            self.extras += [Extra(place, each, depth) for each in (*of_class, *others) if not _is_numbers(each)]
        if parts := [*dict.values(children)]:  # type: ignore[arg-type]
            for part in parts:
                if not self.enter(part, depth + 1, place):
                    self.extras.append(Extra(place, part, depth))
            self._ends[place] = len(self.modules)
        return True

    def parent(self, place: int) -> int:
        """-1 for a model."""
        return self._parents[place]

    def is_training(self, place: int) -> bool:
        return self._training[place]

    def modes(self, place: int) -> set[bool]:
        """The values of `training` in it and its parts."""
        return set(self._training[place : self._ends.get(place, place + 1)])

    def stretch(self, place: int) -> range:
        """The positions of its tensors, and of those of its parts."""
        end = self._ends.get(place, place + 1)
        return range(self._starts[place], self._starts[end] if end < len(self._starts) else len(self._tensors))

    @cached_property
    def positions(self) -> dict[int, int]:
        """Of each tensor, by id."""
        return dict(zip(map(id, self._tensors), range(len(self._tensors)), strict=True))

    @cached_property
    def likenesses(self) -> list[Likeness | None]:
        """By position. None for an empty slot, and for a tensor that takes a closer look."""
        found: list[Likeness | None] = [
            (each.device, each.dtype, each.requires_grad) if is_plain(each) else None for each in self._tensors
        ]
        for position in (position for stretch in self._buffers for position in stretch):
            if likeness := found[position]:
                found[position] = *likeness[:2], None
        return found

    def sizes(self, positions: range) -> dict[Likeness, list[int]]:
        """The number of elements of each tensor, with those that are alike together."""
        found: dict[Any, list[Tensor]] = {}
        window = slice(positions.start, positions.stop)
        for likeness, tensor in zip(self.likenesses[window], self._tensors[window], strict=True):
            found.setdefault(likeness, []).append(tensor)
        return {key: [*map(torch_private.TENSOR_BASE.numel, alike)] for key, alike in found.items() if key}

    def holders_of_odd_tensors(self, known: Iterable[int]) -> Iterator[int]:
        """The places of the modules with one that is unusual, is tied, or has one of these ids."""
        positions, tensors = self.positions, self._tensors
        odd = [positions[key] for key in known if key in positions]
        if len(positions) < len(tensors):
            earlier = [at for at, each in enumerate(tensors) if each is not None and positions[id(each)] != at]
            odd += [*earlier, *(positions[id(tensors[at])] for at in earlier)]
        if not all(self.likenesses):
            odd += [at for at, likeness in enumerate(self.likenesses) if not likeness and tensors[at] is not None]
        return (bisect_right(self._starts, position) - 1 for position in odd)

    def _learn(self, cls: type) -> tuple[ClassView | None, list[object]]:
        view = self._view_of(cls) if issubclass(cls, Module) else None
        return self._classes.setdefault(id(cls), (view, [*held_by_class(view).values()] if view else []))


def is_plain(tensor: Any) -> bool:
    """Whether it answers at once, and runs no code of the user's."""
    return (type(tensor) is Parameter or type(tensor) is Tensor) and not tensor.is_nested


def _is_numbers(value: Any) -> bool:
    """As a convolution's `stride`."""
    is_short = (type(value) is tuple or type(value) is list) and len(value) <= _LONGEST_SIZES
    return _ATOMS.issuperset(map(id, map(type, value if is_short else [value])))
