"""What was seen while cells ran. Objects appear as their ids, so nothing is kept alive."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ipy_torchenv.core.facts import Code

Ids = frozenset[int]


class Cut(NamedTuple):
    code: Code | None
    op: str
    leaves: Ids
    grad_was_off: bool


class Pass(NamedTuple):
    """A call of `backward`."""

    code: Code | None
    has_graph: bool
    is_leaf: bool
    reached: Ids
    cuts: tuple[Cut, ...]  # on the way to this loss


class Write(NamedTuple):
    code: Code | None
    op: str
    elements: int  # of the whole tensor, if a view was written to
    version: int  # of the tensor afterwards, as torch's error gives it


class Call(NamedTuple):
    kind: str  # "clear", "backward", "step", or "write" for an op that may have cleared a gradient
    code: Code | None
    leaves: Ids | None  # None if they are not known
    optimizer: int = 0


class Origin(NamedTuple):
    """The op that made a value that is not finite."""

    code: Code | None
    op: str
    what: str  # "nan" or "inf"
    stage: str  # "forward", "backward", or "data" if it was given one


class BadStep(NamedTuple):
    leaves: Ids
    earliest: int  # steps of one optimizer in one cell, counted from 1
    latest: int


class Forward(NamedTuple):
    """A dropout or batch norm that ran."""

    code: Code | None  # the outermost line of the user's
    module: int
    in_train_mode: bool
    grad_enabled: bool
    trained: bool = False  # a backward followed


class Misfit(NamedTuple):
    """A loss whose operands are amiss."""

    code: Code | None
    op: str
    shapes: tuple[tuple[int, ...], ...] = ()
    squashed_by: str = ""
    squashed_at: Code | None = None


@dataclass
class Recording:
    passes: list[Pass] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    misfits: list[Misfit] = field(default_factory=list)
    stepped: Ids = frozenset()  # the parameters that required grad in some step
    fed: Ids = frozenset()  # and those of them that had a gradient
    origin: Origin | None = None
    bad_step: BadStep | None = None
