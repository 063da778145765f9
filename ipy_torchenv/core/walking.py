"""A walk over things that may be shared, or hold each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")


def breadth_first(start: Item, following: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """`start` and all that it leads to, each once, nearest first."""
    queue, seen = [start], {start}
    for item in queue:
        yield item
        for other in following(item):
            if other not in seen:
                seen.add(other)
                queue.append(other)
