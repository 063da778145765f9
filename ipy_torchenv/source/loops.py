"""Keeps up with which variables are left over from loops, without a replay of all cells."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from ipy_torchenv.core.cells import CellRun
from ipy_torchenv.source.replay import replay_cells


class LoopVariables:
    def __init__(self, to_python: Callable[[str], str]) -> None:
        self._to_python = to_python
        self._known: tuple[int, frozenset[str]] = 0, frozenset()  # after so many cells

    def after(self, finished: Sequence[CellRun], running: CellRun | None) -> frozenset[str]:
        seen, names = self._known
        for number, run in enumerate(finished[seen:], seen + 1):
            names = self._after(run, names)
            self._known = number, names
        return self._after(running, names) if running else names

    def _after(self, run: CellRun, names: frozenset[str]) -> frozenset[str]:
        if {"for", *names}.isdisjoint(re.findall(r"\w+", run.text)):
            return names
        flow = replay_cells([run], self._to_python, thorough=False)
        return names.difference(flow.variables) | flow.loop_variables()
