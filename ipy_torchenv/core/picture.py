"""What `%show_graph` draws."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from ipy_torchenv.core.findings import Finding
from ipy_torchenv.core.plain_data import as_dict

Tone = Literal["error", "warning", "hint", "plain"]


class Mark(NamedTuple):
    tone: Tone
    text: str

    @classmethod
    def of(cls, finding: Finding) -> Mark:
        return cls(finding.severity, f"{finding.severity}[{finding.rule}]")


class Leaf(NamedTuple):
    name: str
    shape: tuple[int, ...] | None
    device: str


@dataclass(frozen=True)
class Box:
    """One with children is a frame round them. Its counts include theirs."""

    key: int
    kind: Literal["ops", "copy", "module", "repeat", "loose"]
    title: str
    type_name: str = ""
    results: tuple[str, ...] = ()  # the named tensors that come out of it
    holds: tuple[str, ...] = ()  # and those that are made on the way
    shape: tuple[int, ...] | None = None  # of the last result
    devices: tuple[str, ...] = ()
    ops: int = 0
    parameters: int = 0
    leaves: tuple[Leaf, ...] = ()  # the parameters, where they are drawn by name
    saved_bytes: int = 0
    freed: bool = False
    marks: tuple[Mark, ...] = ()
    children: tuple[Box, ...] = ()

    def within(self) -> Iterator[Box]:
        yield self
        for child in self.children:
            yield from child.within()


class Edge(NamedTuple):
    """The way of the forward pass. Gradients go the other way."""

    source: int
    target: int
    to_next_pass: bool = False
    between_devices: bool = False


@dataclass(frozen=True, repr=False)
class PictureData:
    headline: str
    boxes: tuple[Box, ...] = ()
    edges: tuple[Edge, ...] = ()
    devices: tuple[str, ...] = ()
    nodes: int = 0
    saved_bytes: int | None = None
    notes: tuple[str, ...] = ()  # what is folded or left out
    findings: tuple[Finding, ...] = ()

    def all_boxes(self) -> list[Box]:
        return [each for box in self.boxes for each in box.within()]

    def to_dict(self) -> dict[str, Any]:
        return as_dict(self)
