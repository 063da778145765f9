"""The requests that a view may make. Each is validated, and nothing in one is evaluated.

`labextension/src/protocol.ts` is the other end.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.core.keys import KEYS

TARGET = "ipy_torchenv.panel"
MARKER = "ipy_torchenv.loaded"
VERSION = 1

MOST_OPEN = 1_000


class Watch(NamedTuple):
    visible: bool = False
    open: Mapping[str, int] = {}  # by id, how many children of a part to send; "" is the list of models


class Action(NamedTuple):
    id: int
    settings: Mapping[str, str] | None  # None asks for a check


def parse(data: object) -> Watch | Action:
    match data:
        case {"type": "watch", "visible": bool(visible), "open": dict(opened)} if len(opened) <= MOST_OPEN:
            if all(type(key) is str and type(count) is int and count > 0 for key, count in opened.items()):
                return Watch(visible, opened)
        case {"type": "check", "id": int(number)}:
            return Action(number, None)
        case {"type": "set", "id": int(number), "key": "grad", "value": str(value)} if value in KEYS["grad"].values:
            return Action(number, {"grad": value})
        case {"type": "set", "id": int(number), "key": "device", "value": str(value)}:
            if re.fullmatch(r"[a-z_]{1,32}(:[0-9]{1,4})?", value):
                return Action(number, {"device": value})
    raise TorchEnvError("the kernel does not understand this request")


def id_of(data: object) -> int | None:
    number = data.get("id") if isinstance(data, dict) else None
    return number if type(number) is int else None
