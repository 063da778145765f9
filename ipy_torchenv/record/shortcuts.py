"""The quick way for an event that repeats, as nearly all do.

Between torch's ops Python runs with cold caches, at a tenth of its usual speed, so every call counts. A repeat is only
recognised, by the frames that were the user's the last time, and put on a list. It is counted later, with many others.
"""

from __future__ import annotations

from collections.abc import Callable
from sys import _getframe
from threading import get_ident
from types import CodeType
from typing import Any

from ipy_torchenv import torch_private
from ipy_torchenv.probe import stacks
from ipy_torchenv.probe.numbers import Reading

MOST_SHORTCUTS = 32


class Shortcut:
    """Its fields are flat, as each further object would be a miss of the cache."""

    __slots__ = ("allowance", "code", "count", "depth", "instruction", "is_backward", "left", "other", "outer", "read")

    def __init__(
        self,
        count: Callable[[Reading], object],
        allowance: Callable[[], int],
        read: Callable[[Any], Reading] | None = None,
    ) -> None:
        self.count = count
        self.allowance = allowance  # how often it may be taken before one takes more than counting
        self.read = read  # gives what `count` is given: the loss or the learning rate
        self.left = 0
        self.other: Shortcut | None = None  # with the same key
        # The user's innermost frame. Only a backward has the outer ones too: a new call of a function shows there.
        self.depth, self.instruction = 0, 0
        self.code: CodeType | None = None
        self.outer: stacks.Depths = ()
        self.is_backward = False


class Shortcuts:
    def __init__(self, thread: int | None) -> None:
        self.stops_at_nan = True
        self._thread = thread
        self._taken: list[tuple[Shortcut, Reading]] = []
        self._by_key: dict[int, Shortcut] = {}
        self._all: dict[tuple[int, stacks.Depths], Shortcut] = {}
        self._missed: tuple[int, stacks.Depths] | None = None

    @torch_private.never_compiled
    def take(self, key: int, subject: Any) -> bool:
        """False if the event must go the long way."""
        shortcut = self._by_key.get(key)
        try:
            while shortcut is not None:
                frame = _getframe(shortcut.depth)
                if frame.f_lasti == shortcut.instruction and frame.f_code is shortcut.code:
                    for depth, code, instruction in shortcut.outer:
                        frame = _getframe(depth)
                        if frame.f_lasti != instruction or frame.f_code is not code:
                            break
                    else:
                        break
                shortcut = shortcut.other
            if shortcut is not None and shortcut.left > 0:
                reading = shortcut.read(subject) if shortcut.read else None
                if not (type(reading) is float and reading - reading and self.stops_at_nan):
                    shortcut.left -= 1
                    self._taken.append((shortcut, reading))
                    return True
        except Exception:  # the stack is not that deep now; the long way reports anything else
            pass
        if get_ident() == self._thread:
            self._missed = key, stacks.depths(_getframe(1))
        return False

    def catch_up(self) -> None:
        """Before anything else reads or adds to the log."""
        taken, self._taken = self._taken, []
        for shortcut, reading in taken:
            shortcut.count(reading)

    def renew(self, offered: Shortcut | None = None) -> None:
        """After an event that has gone the long way, which may have changed any allowance."""
        missed, self._missed = self._missed, None
        if offered and missed and missed[1]:
            self._add(offered, *missed)
        for shortcut in self._all.values():
            shortcut.left = shortcut.allowance()

    def forget(self) -> None:
        """May be called at any moment, from any thread. What has been taken is still counted."""
        self._by_key, self._all = {}, {}

    def _add(self, offered: Shortcut, key: int, frames: stacks.Depths) -> None:
        if known := self._all.get((key, frames)):
            known.count, known.allowance, known.read = offered.count, offered.allowance, offered.read
        elif len(self._all) < MOST_SHORTCUTS:
            offered.depth, offered.code, offered.instruction = frames[0]
            offered.outer = frames[1:] if offered.is_backward else ()
            offered.other = self._by_key.get(key)
            self._by_key[key] = self._all[key, frames] = offered
