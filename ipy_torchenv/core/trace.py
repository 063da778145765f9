"""A graph as the ops of its forward pass, in their order."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ipy_torchenv.core.facts import Overwritten, Tensor


@dataclass(eq=False, repr=False, slots=True)
class Op:
    kind: str  # `addmm`, or the name of a custom Function
    device: str
    shape: tuple[int, ...] | None
    place: int  # in the trace
    inputs: list[Op] = field(default_factory=list)
    leaves: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)  # those that have a name
    saved_bytes: int = 0
    freed: bool = False
    overwritten: Overwritten | None = None
    is_wanted: bool = True  # False if it does not depend on what `--wrt` names
    is_root: bool = False
    # In the middle of a long loop, one pass stands for many, and its bytes and results are theirs too.
    times: int = 1
    period: int = 0
    nodes: int = 1  # all that it stands for


class Drawing(NamedTuple):
    """What to trace, by the names of the asked expressions."""

    roots: tuple[str, ...]
    wrt: tuple[str, ...] = ()
    focus: tuple[str, ...] = ()


@dataclass(repr=False)
class Trace:
    ops: list[Op]
    roots: list[Tensor]
    nodes: int
    leaves: list[Tensor]
    saved_bytes: int | None
    hidden: list[str]
