"""How much is said without being asked."""

import enum

LEVELS = ("off", "errors", "on", "record")  # each includes the one before

SPOKEN_RULES = (
    *("stale-optimizer", "unregistered-submodule", "unregistered-tensor"),
    *("wrong-freeze", "loss-rewrapped", "nan-gradient"),
)


class Effort(enum.Enum):
    """How far a check goes."""

    ON_REQUEST = enum.auto()
    AFTER_EACH_CELL = enum.auto()  # less of each large container
    UNASKED = enum.auto()  # a bounded part of the objects and the cells, however many there are
