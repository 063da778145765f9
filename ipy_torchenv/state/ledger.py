"""Which cell last changed each key, found by comparing what torch says over time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ipy_torchenv.core.environment import Setting
from ipy_torchenv.core.keys import KEYS
from ipy_torchenv.state.changes import slot
from ipy_torchenv.state.switches import SWITCHES


class Ledger:
    def __init__(self) -> None:
        self._settings: dict[tuple[int | None, str], Setting] = {}

    def update(self, cell: int | None, origin: str, rewritten: Iterable[str] = ()) -> tuple[Setting, ...]:
        """Credit every change since the last update, and the `rewritten` keys even if they read the same."""
        for key, switch in SWITCHES.items():
            known = self._settings.setdefault(slot(key), Setting(key, KEYS[key].default))
            if (value := switch.read()) != known.value or key in rewritten:
                self._settings[slot(key)] = Setting(key, value, cell, origin)
        return tuple(self._settings[slot(key)] for key in SWITCHES)

    @contextmanager
    def passing(self, keys: Iterable[str]) -> Iterator[None]:
        """A change that is undone afterwards leaves the credit where it was."""
        earlier = {slot(key): self._settings[slot(key)] for key in keys}
        try:
            yield
        finally:
            self._settings.update(earlier)
