"""A scan that nobody asked for. Its work is bounded, whatever the notebook holds."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import compress, islice
from typing import Any

import torch
from torch import nn

from ipy_torchenv.core.errors import TooMuchToDoUnasked
from ipy_torchenv.core.facts import Tensor, Thing
from ipy_torchenv.probe import anchors, tensors
from ipy_torchenv.probe.classes import ClassView, classes_of
from ipy_torchenv.probe.objects import CONTAINERS, Limits, Scanner

MOST_THINGS = 4_000
MOST_VARIABLES = 1_000  # but for models, optimizers and those that the latest cells mention
MOST_ITEMS = 1_500  # of all containers together
MOST_PASSED_OVER = 300_000  # numbers and strings in them
MOST_NODES = 5_000
MOST_READ = 20_000_000  # elements of all tensors whose values are read

_LIMITS = Limits(items=500, objects=1_000)
_TRAINED = (nn.Module, torch.optim.Optimizer)


class UnaskedScanner(Scanner):
    """Data may be left out. Part of a model or an optimizer may not, since rules would take that part for missing."""

    most_read = MOST_READ

    def __init__(self) -> None:
        super().__init__(_LIMITS)
        self._items_left = self._numbers_left = 0

    def scan(self, variables: Mapping[str, object]) -> dict[str, Thing]:
        self._items_left, self._numbers_left = MOST_ITEMS, MOST_PASSED_OVER
        return super().scan(variables)

    def tensor(self, value: torch.Tensor) -> Tensor:
        if len(self.found) > MOST_THINGS:
            raise TooMuchToDoUnasked
        return super().tensor(value)

    def can_walk_graphs(self) -> bool:
        results = (value for value, fact in self.found.values() if isinstance(fact, Tensor) and not fact.is_leaf)
        roots = [node for value in results if (node := tensors.read(value, "grad_fn")) is not None]
        return anchors.nodes_below(roots, MOST_NODES)[1]

    def _open(self, value: Any, thing: Thing, view: ClassView, depth: int, library_depth: int) -> None:
        if len(self.found) > MOST_THINGS:
            raise TooMuchToDoUnasked
        super()._open(value, thing, view, depth, library_depth)

    def _items(self, value: Any, thing: Thing, view: ClassView) -> list[tuple[str, object]]:
        base: Any = next(base for base in CONTAINERS if issubclass(type(value), base))
        first = list(islice(dict.values(value) if base is dict else base.__iter__(value), 1))
        if min(self._items_left, self._numbers_left) <= 0 and first and not issubclass(type(first[0]), _TRAINED):
            self.cut_short[thing] = "what there was no time for"
            return []
        items = super()._items(value, thing, view)
        has_rows = bool(first) and issubclass(type(first[0]), CONTAINERS)
        self._items_left -= len(items)
        self._numbers_left -= min(base.__len__(value) * (100 if has_rows else 1), 100 * _LIMITS.items)
        return items


def worth_scanning(variables: Mapping[str, object], mentioned: Iterable[str]) -> Mapping[str, object]:
    if len(variables) <= MOST_VARIABLES:
        return variables
    trained = {key for key, cls in classes_of(variables.values()).items() if issubclass(cls, _TRAINED)}
    wanted = compress(variables, map(trained.__contains__, map(id, map(type, variables.values()))))
    return {name: variables[name] for name in (*wanted, *mentioned) if name in variables}
