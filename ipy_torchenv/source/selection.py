"""Chooses the cells to replay where time is short: the latest, and earlier ones that define what those use."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from ipy_torchenv.core.cells import CellRun
from ipy_torchenv.core.errors import TooMuchToDoUnasked

LATEST_CHARACTERS = 12_000
EARLIER_CHARACTERS = 8_000
MOST_SEARCHED = 400_000  # characters of earlier cells
_PER_CELL = 60  # what a cell costs beside its text

_WORD = re.compile(r"[^\W\d]\w*")
_DEFINING = re.compile(
    r"^(?:(?:async )?def|class) (\w+)|^(?:from \S+ )?import (.*)|(?:^|; ?)([\w, ]+?) ?=(?!=)", re.MULTILINE
)


class Selection(NamedTuple):
    first_whole: int  # all cells from here on
    earlier: frozenset[int] = frozenset()


def select(cells: Sequence[CellRun]) -> Selection:
    first, size = len(cells), 0
    while first and (size := size + len(cells[first - 1].text) + _PER_CELL) <= LATEST_CHARACTERS:
        first -= 1
    if cells and first == len(cells):
        raise TooMuchToDoUnasked
    return Selection(first, frozenset(_defining(cells, first)) if first else frozenset())


def _defining(cells: Sequence[CellRun], first: int) -> list[int]:
    wanted = {word for run in cells[first:] for word in _WORD.findall(run.text)}
    chosen, room, searched = [], EARLIER_CHARACTERS, 0
    needs_switch = cells[first].grad_enabled is False
    for index in reversed(range(first)):
        run = cells[index]
        if (searched := searched + len(run.text) + _PER_CELL) > MOST_SEARCHED:
            break
        defined = {word for groups in _DEFINING.findall(run.text) for word in _WORD.findall(" ".join(groups))}
        is_switch = needs_switch and run.grad_enabled is not False
        if (is_switch or not wanted.isdisjoint(defined)) and len(run.text) + _PER_CELL <= room:
            chosen.append(index)
            room -= len(run.text) + _PER_CELL
            wanted = (wanted | set(_WORD.findall(run.text))) - defined
        needs_switch &= not is_switch
    return chosen
