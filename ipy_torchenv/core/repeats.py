"""Finds where a sequence repeats itself."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

LONGEST_PERIOD = 20_000
_TRIES = 12  # periods that are tried at each place: the distances to the next items like it


class Repeat(NamedTuple):
    start: int
    period: int
    times: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.times


def find(items: Sequence[Hashable], is_worth: Callable[[Repeat], bool]) -> Iterator[Repeat]:
    """From left to right and without overlap; at each place, the one that covers most."""
    codes: dict[Hashable, int] = {}
    text = [codes.setdefault(item, len(codes)) for item in items]
    following, start = _next_alike(text), 0
    while start < len(text):
        best, other = Repeat(start, 1, 1), start
        for _ in range(_TRIES):
            other = following[other]
            period = other - start
            if other + period > len(text) or period > LONGEST_PERIOD:
                break
            is_covered = other + period <= best.stop and period % best.period == 0  # it would end where that does
            if not is_covered and text[other - 1] == text[other + period - 1]:
                found = Repeat(start, period, _times(text, start, period))
                if found.times > 1 and found.stop > best.stop and is_worth(found):
                    best = found
        if best.times > 1:
            yield best
        start = best.stop


def _next_alike(text: list[int]) -> list[int]:
    following, nearest = [len(text)] * len(text), dict[int, int]()
    for place, code in enumerate(text):
        if code in nearest:
            following[nearest[code]] = place
        nearest[code] = place
    return following


def _times(text: list[int], start: int, period: int) -> int:
    """Compares ever longer stretches with the same ones a period later, so that a miss is found early."""
    matched, stride = 0, 8
    while stride:
        here = start + matched
        if (
            here + period + stride <= len(text)
            and text[here : here + stride] == text[here + period : here + period + stride]
        ):
            matched, stride = matched + stride, stride * 2
        else:
            stride //= 2
    return 1 + matched // period
