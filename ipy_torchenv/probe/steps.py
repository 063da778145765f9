"""What one types to get from an object to a member: `.fc`, `[0]`, `["age"]`."""

from __future__ import annotations

import keyword
from types import NoneType
from typing import Any

import torch
from torch import nn

from ipy_torchenv.core.facts import index_step
from ipy_torchenv.probe.classes import entries

_BY_POSITION = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_BY_KEY = (nn.ModuleDict, nn.ParameterDict)
_USUAL = {"weight": ".weight", "bias": ".bias"}


def to_item(key: object, position: int) -> str:
    if type(key) is int or type(key) is str:
        return index_step(key)
    parts = key if type(key) is tuple else (key,)
    is_literal = all(type(part) in (str, int, float, bool, NoneType) for part in parts)
    return f"[{key!r}]" if is_literal else f"[<key {position}>]"


def registered(owner: type, table: Any) -> list[tuple[str, Any]]:
    """What is in one of a module's tables, with the step to each."""
    is_scripted = not issubclass(type(table), dict) and issubclass(owner, torch.jit.ScriptModule)
    found = list(table.items()) if is_scripted else entries(table)
    if issubclass(owner, _BY_KEY):
        return [(index_step(str(name)), item) for name, item in found]
    return [(_USUAL.get(name) or _to_registered(owner, str(name), type(item)), item) for name, item in found]


def _to_registered(owner: type, name: str, cls: type) -> str:
    if name.isdecimal() and issubclass(owner, _BY_POSITION):
        return f"[{name}]"
    if name.isidentifier() and not keyword.iskeyword(name):
        return f".{name}"
    kind = "parameter" if issubclass(cls, nn.Parameter) else "buffer" if issubclass(cls, torch.Tensor) else "submodule"
    return f".get_{kind}({index_step(name)[1:-1]})"
