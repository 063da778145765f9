"""Keeps a deep graph that has been looked at from overflowing the C stack when it is freed.

Recent torch frees a node by recursion once Python has seen it, and about 40,000 in a row kill the process. So every
`SPACING` levels a node is also held from its parent's `metadata`, by an object that lets go of it from a loop.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from itertools import islice
from typing import Any

from ipy_torchenv import torch_private

SPACING = 256

_KEY = "ipy_torchenv.anchor"


class _Anchor:
    __slots__ = ("nodes",)

    _releasing = threading.local()  # on the class, since module globals may be gone at exit

    def __init__(self) -> None:
        self.nodes: list[Any] = []

    def __del__(self) -> None:
        state = self._releasing.__dict__
        if "queue" in state:
            state["queue"] += self.nodes
            self.nodes.clear()
            return
        queue = state["queue"] = self.nodes
        try:
            while queue:
                queue.pop()
        finally:
            del state["queue"]


def anchor(parent: Any, child: Any) -> None:
    """The parent holds the child anyway, so nothing lives longer for it."""
    held = parent.metadata.get(_KEY)
    if held is None:
        held = parent.metadata[_KEY] = _Anchor()
    if not any(node is child for node in held.nodes):
        held.nodes.append(child)


def anchor_inputs(node: Any) -> None:
    """For a node that is looked at on its own. Many such looks may cover a deep graph."""
    for child, _ in node.next_functions:
        if child is not None:
            anchor(node, child)


def nodes_below(roots: Sequence[Any], most: int) -> tuple[list[Any], bool]:
    """The nodes of a graph, nearest to the roots first, and whether those are all."""
    nodes = list(dict.fromkeys(roots))
    seen, opened = set(nodes), 0
    try:
        for node in islice(nodes, most):
            opened += 1
            for child, _ in node.next_functions:
                if child is not None and child not in seen:
                    seen.add(child)
                    nodes.append(child)
    finally:
        if opened >= SPACING or opened < len(nodes):
            _anchor_by_age(nodes, opened)
    return nodes, opened == len(nodes)


def _anchor_by_age(nodes: list[Any], opened: int) -> None:
    """Along any path nodes get older, so this anchors it every `SPACING` at least, whichever part has been seen."""
    ages = {node: moment // SPACING for node, moment in zip(nodes, torch_private.moments(nodes), strict=True)}
    for node in nodes[:opened]:
        for child, _ in node.next_functions:
            if child is not None and ages.get(child) != ages[node] and type(child).__name__ != "AccumulateGrad":
                anchor(node, child)
