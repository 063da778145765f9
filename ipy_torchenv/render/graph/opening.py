"""Chooses the parts that are drawn open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ipy_torchenv.core.facts import Thing
from ipy_torchenv.core.trace import Op
from ipy_torchenv.render.graph.parts import Part

ONE_SCREEN = 13  # boxes
WITH_FAULTS = 28
MOST_BOXES = 120  # Graphviz takes seconds for some graphs of twice that


class View(NamedTuple):
    depth: int | None = None
    focus: Sequence[Thing] = ()
    wrt: Sequence[Thing] = ()


class Opening:
    def __init__(self, parts: list[Part], view: View, blamed: Iterable[Thing]) -> None:
        self.opened: set[Part] = set()
        self.is_capped = False
        self._top = wanted(parts)
        self._boxes = len(self._top)
        if view.depth is not None:
            self._to_depth(view.depth)
        for thing in (*view.focus, *view.wrt):
            self._reveal(_holds({thing}), MOST_BOXES)
        if view.focus:
            inside = {each for thing in view.focus for each in thing.within()}
            self._look_into([part for part in self.closed() if part.modules and inside.issuperset(part.modules)])
        elif view.depth is None:
            self._open_all([part for part in self._top if _is_whole(part) and part.kind == "module"], WITH_FAULTS)
            self._reveal(_is_uneven, WITH_FAULTS)
            self._reveal(_holds(set(blamed)), ONE_SCREEN + 4)
            self._fill(self._top, ONE_SCREEN)

    def closed(self) -> list[Part]:
        return self._closed(self._top)

    def _closed(self, parts: Iterable[Part]) -> list[Part]:
        return [
            each for part in wanted(parts) for each in (self._closed(part.children) if part in self.opened else [part])
        ]

    def _open_all(self, parts: list[Part], most: int) -> bool:
        """All or none, so that parts of one rank look alike."""
        added = sum(len(wanted(part.children)) - 1 for part in parts)
        if parts and self._boxes + added <= most:
            self.opened.update(parts)
            self._boxes += added
            return True
        self.is_capped |= bool(parts) and most == MOST_BOXES
        return False

    def _to_depth(self, depth: int) -> None:
        """Loops do not count as a level. Single layers open when nothing else is left, and runs of ops after them."""
        for level in range(depth + 1):
            while self._open_all([each for each in self.closed() if _is_loop(each)], MOST_BOXES):
                pass
            closed = [each for each in self.closed() if each.children]
            whole, layers = (
                [each for each in closed if test(each)] for test in (_is_whole, lambda each: each.is_layer)
            )
            if level == depth or not self._open_all(whole or layers or closed, MOST_BOXES):
                return

    def _reveal(self, is_hiding: Callable[[Part], bool], most: int) -> None:
        while any([self._open_all([each], most) for each in self.closed() if each.children and is_hiding(each)]):  # noqa: C419
            pass

    def _look_into(self, parts: list[Part]) -> None:
        before = self._boxes
        self._open_all([part for part in parts if part.children], MOST_BOXES)
        self._fill(parts, before + ONE_SCREEN)
        if all(not _is_whole(part) for part in parts):  # a single layer is shown op by op
            self._open_all([each for each in self._closed(parts) if each.kind == "run" and each.children], MOST_BOXES)

    def _fill(self, parts: list[Part], most: int) -> None:
        while True:
            closed = [each for each in self._closed(parts) if _is_whole(each)]
            repeats = [each for each in closed if each.kind != "module"]
            largest = max(closed, key=lambda each: len(each.ops), default=None)
            dominant = [largest] if largest and 2 * len(largest.ops) > sum(len(each.ops) for each in parts) else []
            if not any(self._open_all(each, most) for each in (closed, repeats, dominant)):
                return


def wanted(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if any(op.is_wanted for op in part.ops)]


def is_partly_freed(ops: Sequence[Op]) -> bool:
    return any(op.freed for op in ops) and any(op.saved_bytes for op in ops)


def _is_whole(part: Part) -> bool:
    """Whether opening it shows layers or passes, and not only the ops of one layer."""
    is_unrolled = any(child.kind == "steps" for child in part.children)
    return part.kind in ("module", "steps", "stack") and (is_unrolled or not part.is_layer)


def _is_loop(part: Part) -> bool:
    return part.kind in ("steps", "stretch", "stack") and not part.modules


def _is_uneven(part: Part) -> bool:
    """Whether it has a second device, an overwritten tensor or the edge of a freed graph somewhere inside."""
    if len({op.device for op in part.ops}) > 1:
        return True
    return not part.is_layer and (is_partly_freed(part.ops) or any(op.overwritten for op in part.ops))


def _holds(things: set[Thing]) -> Callable[[Part], bool]:
    inside = {each for thing in things for each in thing.within()}

    def holds(part: Part) -> bool:
        if part.modules and inside.issuperset(part.modules):
            return False  # it is the thing itself
        is_small = part.kind == "run" or part.is_layer
        return not inside.isdisjoint(part.results[:-1] if is_small else [*part.leaves, *part.results])

    return holds
