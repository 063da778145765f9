"""Keeps a deep graph that has been looked at from overflowing the C stack when it is freed.

Recent torch frees a node by recursion once Python has seen it, and about 40,000 in a row kill the process. So every
`SPACING` levels a node is also held from its parent's `metadata`, by an object that lets go of it from a loop.
"""

from __future__ import annotations

import threading
from typing import Any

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
