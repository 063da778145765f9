"""The copies that the device mode has made."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ipy_torchenv.core.facts import Code


class Reason(Enum):
    MET = auto()  # CPU data met a tensor on the device
    WRITTEN = auto()  # the op updates a CPU tensor on the side, so it ran there
    NUMBERS = auto()  # lengths that the CPU must read
    NUMPY = auto()
    MISSING = auto()  # the device lacks the op or the dtype
    GENERATOR = auto()
    WORKERS = auto()


@dataclass
class Copies:
    """Those that one line caused for one reason."""

    reason: Reason
    device: str
    code: Code | None
    subject: str  # the op or the user's name for the tensor; may be empty
    number: int = 0
    nbytes: int = 0


# Since the last cell began. The mode adds to it, and the shell empties it.
pending: dict[object, Copies] = {}
