"""What `%show_graph` draws."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

from ipy_torchenv.core.findings import Finding

Tone = Literal["error", "warning", "hint", "plain"]


class Mark(NamedTuple):
    tone: Tone
    text: str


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
        return {
            "headline": self.headline,
            "boxes": list(map(_as_dict, self.boxes)),
            "edges": [edge._asdict() for edge in self.edges],
            "devices": list(self.devices),
            "nodes": self.nodes,
            "saved_bytes": self.saved_bytes,
            "notes": list(self.notes),
            "findings": [finding.to_dict() for finding in self.findings],
        }


def _as_dict(box: Box) -> dict[str, Any]:
    plain = {key: list(value) if type(value) is tuple else value for key, value in asdict(box).items()}
    nested = {"leaves": [each._asdict() for each in box.leaves], "marks": [each._asdict() for each in box.marks]}
    return plain | nested | {"children": list(map(_as_dict, box.children))}
