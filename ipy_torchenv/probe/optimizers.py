"""Reads what an optimizer holds from its attributes, whatever the user has put there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ipy_torchenv.probe.classes import by_name, entries


def groups(attributes: dict[str, Any]) -> Iterator[tuple[list[torch.Tensor], float | None]]:
    """The parameters of each, and its learning rate if that is a plain number."""
    listed = attributes.get("param_groups")
    for group in map(by_name, listed if type(listed) is list else ()):
        held, rate = group.get("params"), group.get("lr")
        parameters = [each for each in held if _is_tensor(each)] if type(held) is list else []
        yield parameters, float(rate) if type(rate) is int or type(rate) is float else None


def state(attributes: dict[str, Any]) -> Iterator[tuple[torch.Tensor, dict[str, torch.Tensor]]]:
    for parameter, kept in entries(attributes.get("state")):
        if _is_tensor(parameter):
            yield parameter, {key: item for key, item in entries(kept) if type(key) is str and _is_tensor(item)}


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)
