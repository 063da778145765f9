"""Ops that were seen to run: by the recorder, or afterwards in the graph of a loss."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ipy_torchenv.core.facts import Code

Shape = tuple[int, ...]


class Stack:
    """The user's lines that were running, from the inside out."""

    __slots__ = ("is_direct", "lines")

    def __init__(self, lines: tuple[Code, ...] = (), is_direct: bool = False) -> None:
        self.lines = lines
        self.is_direct = is_direct  # the innermost called torch itself, with no library in between


@dataclass(frozen=True, eq=False, repr=False, slots=True)
class SeenOp:
    name: str  # empty for a tensor whose making was not seen
    inputs: tuple[SeenOp, ...] = ()
    shape: Shape | None = None
    has_graph: bool = True  # whether its result requires grad
    stack: Stack | None = None  # a graph has no lines
    grad_enabled: bool = True
    leaf: int = 0  # the run log's number for it, if its result is a leaf that requires grad
    layer: int = 0  # the id of the layer of torch's that ran it
    is_unreduced: bool = False  # a loss with `reduction="none"`


class SeenOrigin(NamedTuple):
    """The op that made a value that is not finite."""

    op: SeenOp
    what: str  # "nan" or "inf"
    stage: str  # "forward", "backward", or "data" if it was given one


class SeenWrite(NamedTuple):
    op: SeenOp  # without its inputs
    elements: int  # of the whole tensor, if a view was written to
    version: int  # of the tensor afterwards, as torch's error gives it


class SeenForward(NamedTuple):
    """A dropout or batch norm that ran."""

    op: SeenOp  # without its inputs
    training: bool
    was_trained_on: bool = False  # a backward followed


class SeenLoss(NamedTuple):
    stack: Stack  # of the backward
    op: SeenOp


@dataclass(repr=False)
class Recording:
    """What only the function mode shows of one cell."""

    losses: list[SeenLoss] = field(default_factory=list)
    writes: list[SeenWrite] = field(default_factory=list)
    forwards: list[SeenForward] = field(default_factory=list)
    origin: SeenOrigin | None = None
