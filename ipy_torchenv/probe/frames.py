"""The user's code that is running now, and its names for a tensor."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from types import FrameType

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Code
from ipy_torchenv.probe.classes import ClassView, by_name
from ipy_torchenv.probe.objects import AFTER_EACH_CELL, Scanner
from ipy_torchenv.probe.places import place
from ipy_torchenv.probe.stacks import of_user
from ipy_torchenv.probe.survey import scan_and_name


def innermost_of_user() -> FrameType | None:
    return next(of_user(sys._getframe(1)), None)


def users_locals() -> dict[str, object]:
    """The variables of the user's functions that are running. An inner one's come first."""
    return {name: value for frame in reversed([*of_user(sys._getframe(1))]) for name, value in _locals(frame).items()}


def first_named(tensor: torch.Tensor | None, innermost: FrameType | None) -> tuple[str, Code | None]:
    """The outermost line that has a name for the tensor: `model(batch)` rather than `self.fc(x)`."""
    for frame in reversed(list(of_user(innermost))) if tensor is not None else ():
        code = place(frame.f_code, frame.f_lineno)
        line = "".join(code.text.split("\n")[code.line - 1 : code.line])
        names = [name for name, value in _named_in(frame) if value is tensor]
        if found := next((name for name in names if not line or _mentions(line, name)), None):
            return found, code
    return "", innermost and place(innermost.f_code, innermost.f_lineno)


def notebook_name(tensor: torch.Tensor) -> tuple[str, str]:
    """`model.fc.weight` and `model`, or empty strings."""
    outermost = [*of_user(sys._getframe(1))][-1:]
    variables = {
        name: value for frame in outermost for name, value in by_name(frame.f_globals).items() if name[:1] != "_"
    }
    variables.pop("Out", None)
    with torch_private.no_torch_function():
        fact = scan_and_name(Scanner(AFTER_EACH_CELL), variables, {"": tensor}, ()).asked[""]
    return fact.name, fact.variable.name


def _mentions(line: str, name: str) -> bool:
    return re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", line) is not None


def _named_in(frame: FrameType) -> Iterator[tuple[str, object]]:
    variables = {name: frame.f_globals[name] for name in frame.f_code.co_names if name in frame.f_globals}
    variables |= _locals(frame)
    yield from variables.items()
    if "self" in variables:
        attributes = ClassView(type(variables["self"])).attributes(variables["self"])
        yield from ((f"self.{name}", value) for name, value in attributes.items())


def _locals(frame: FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    if snapshot is frame.f_globals:
        return {}
    values = dict(snapshot)
    # Before Python 3.13 the frame keeps this snapshot, and all in it. If `locals()` has handed it out, it stays.
    if type(snapshot) is dict and sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None:
        for name in frame.f_code.co_varnames:
            snapshot.pop(name, None)
    return values
