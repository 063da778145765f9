"""The order of one cell's events. Each is counted; the order is kept around every new one, and at the end."""

from __future__ import annotations

from collections import deque
from itertools import islice, takewhile
from typing import TypeVar

from ipy_torchenv.core.logged import GAP, Logged

Entry = TypeVar("Entry", bound=Logged)

AFTER_A_NEW_ONE = 400  # events that are kept in order
AT_THE_END = 100  # and before a new one
MOST_IN_ORDER = 2_000
MOST_ENTRIES = 256  # a cell may make an optimizer for each sample


class Journal:
    def __init__(self) -> None:
        self.entries: dict[object, Logged] = {}
        self._kept: deque[Logged] = deque(maxlen=MOST_IN_ORDER)
        self._latest: deque[Logged] = deque(maxlen=AT_THE_END)
        self._most_entries = MOST_ENTRIES
        self._room = 0  # below zero, it counts the events that have been left out

    def add(self, key: object, entry: Entry) -> Entry:
        if len(self.entries) >= self._most_entries:
            self._drop_ended()
        self._kept += self._left_out()
        self._room = AFTER_A_NEW_ONE
        self.entries[key] = entry
        return entry

    def count(self, entry: Logged) -> None:
        entry.times += 1
        self._latest.append(entry)
        self._room -= 1
        if self._room >= 0:
            self._kept.append(entry)

    def since(self, entry: Logged) -> list[Logged]:
        """What has happened since it last did, latest first."""
        return list(takewhile(lambda other: other is not entry, reversed(self._latest)))

    def order(self) -> list[Logged]:
        kept = [*self._kept, *self._left_out()]
        if len(self._kept) < MOST_IN_ORDER:
            return kept
        in_order = set(kept)
        crowded_out = [entry for entry in self.entries.values() if entry not in in_order]
        return [*(each for entry in crowded_out for each in (entry, GAP)), GAP, *kept]

    def _drop_ended(self) -> None:
        """The older half, but for those of optimizers that still exist: Pyro has one for each parameter."""
        for key, entry in list(self.entries.items())[: len(self.entries) // 2]:
            if entry.kind != "backward" and not (entry.run and entry.run.identity):
                del self.entries[key]
        self._most_entries = max(MOST_ENTRIES, 2 * len(self.entries))

    def _left_out(self) -> list[Logged]:
        missing, known = max(-self._room, 0), len(self._latest)
        if missing > known:
            return [GAP, *self._latest]
        return list(islice(self._latest, known - missing, None))
