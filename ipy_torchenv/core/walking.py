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


def depth_first(start: Item, following: Callable[[Item], Iterable[Item]]) -> Iterator[Item]:
    """All that `start` leads to, each once and after all that it leads to itself. It takes no recursion."""
    path, seen = [(start, iter(following(start)))], {start}
    while path:
        item, others = path[-1]
        for other in others:
            if other not in seen:
                seen.add(other)
                path.append((other, iter(following(other))))
                break
        else:
            path.pop()
            yield item
