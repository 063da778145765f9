"""What a move did, as shown to the user."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipy_torchenv.core.plain_data import as_dict


@dataclass(frozen=True)
class Moved:
    name: str  # a variable; with a model go its gradients, with an optimizer its state
    tensors: int
    nbytes: int


@dataclass(frozen=True)
class Stayed:
    name: str
    device: str
    reason: str


@dataclass(frozen=True, repr=False)
class MoveData:
    device: str
    moved: tuple[Moved, ...] = ()
    stayed: tuple[Stayed, ...] = ()
    skipped: tuple[str, ...] = ()
    default_device: str = ""  # given if everything was to move, and new tensors are made elsewhere

    def to_dict(self) -> dict[str, Any]:
        return as_dict(self)
