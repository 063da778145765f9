"""Tells of training events inside `torch.compile`, with no graph break and no guard.

A listener cannot run there. But the compiler replays an assignment to a plain object after each run of the graph, so
traced code leaves word in an attribute, and the dispatcher passes it on before the next event.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from ipy_torchenv import torch_private

if TYPE_CHECKING:
    from ipy_torchenv.core.facts import Code


class _Board:
    pass


_board = _Board()
_lines: dict[str, tuple[Code, ...]] = {}  # by attribute of the board

pending: dict[str, object] = vars(_board)


def leave_word(kind: str, subject: object) -> None:
    setattr(_board, _attribute_for(kind), subject)


def leave_word_of_clipping() -> None:
    if _is_clipping():
        leave_word("clip", None)


def take() -> list[tuple[str, Any, tuple[Code, ...]]]:
    """The kind, the subject and the user's lines of each event since the last call, in order."""
    words = list(pending.items())
    pending.clear()
    return [(name.partition("_")[0], subject, _lines[name]) for name, subject in words]


@torch_private.constant_to_compiler
def _attribute_for(kind: str) -> str:
    """Runs once, while the code is traced."""
    from ipy_torchenv.probe import stacks

    name = f"{kind}_{len(_lines)}"
    _lines[name] = stacks.lines_of_traced(torch_private.traced_stack(), sys._getframe())
    return name


@torch_private.constant_to_compiler
def _is_clipping() -> bool:
    return not any("total_norm" in frame.name for frame in torch_private.traced_stack())
