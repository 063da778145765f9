"""A number for each step of a run, in bounded memory."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence


class Curve:
    """Holds every step until it is thinned. Thinning keeps the ends and, of each stretch, the extremes and any NaN."""

    def __init__(self) -> None:
        self._steps = array("L")
        self._values = array("d")

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[tuple[int, float]]:
        return zip(self._steps, self._values, strict=True)

    def extend(self, first_step: int, values: Sequence[float | None]) -> None:
        """None stands for a step at which it was not seen."""
        steps: Sequence[int] = range(first_step, first_step + len(values))
        known = [value for value in values if value is not None]
        if len(known) < len(values):
            steps = [step for step, value in zip(steps, values, strict=True) if value is not None]
        self._steps, self._values = self._steps + array("L", steps), self._values + array("d", known)

    def thin(self) -> None:
        """To about half of its points. The stretches are equally long, so old steps are not thinned again and again."""
        steps, values = self._steps, self._values
        if len(steps) <= 8:
            return
        width = 1 << math.ceil(math.log2((steps[-1] - steps[0]) * 4 / len(steps)))
        kept, start = {0, len(steps) - 1}, 0
        while start < len(steps):
            end = bisect_left(steps, (steps[start] // width + 1) * width, start)
            kept.update(start + position for position in _telling(values[start:end].tolist()))
            start = end
        positions = sorted(kept)
        self._steps, self._values = (
            array("L", map(steps.__getitem__, positions)),
            array("d", map(values.__getitem__, positions)),
        )


def _telling(values: list[float]) -> list[int]:
    """The positions of the lowest, the highest, and the first that is not finite."""
    if math.isfinite(sum(values)):
        return [values.index(min(values)), values.index(max(values))]
    finite = [value for value in values if math.isfinite(value)]
    broken = [position for position, value in enumerate(values) if not math.isfinite(value)][:1]
    return [*broken, values.index(min(finite)), values.index(max(finite))] if finite else broken
