"""The tensors that one node saved for backward, read without running a hook or a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any, NamedTuple

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.failures import Failure, says
from ipy_torchenv.probe.classes import unwrapped_code


class Saved(NamedTuple):
    freed: bool = False
    overwritten: torch.Tensor | None = None


def held(node: Any, slots: tuple[str, ...]) -> Iterator[torch.Tensor]:
    """The tensors that the node keeps in memory, also those that a hook packed as they were."""
    for slot in slots:
        try:
            values = list(torch_private.raw_saved(node, slot))
        except RuntimeError:  # a freed list
            continue
        yield from (value for value, _ in values if issubclass(type(value), torch.Tensor))


def examine(node: Any, slots: tuple[str, ...]) -> Saved:
    freed, overwritten = False, None
    for slot in slots:
        present: list[torch.Tensor] = []
        try:
            values = list(torch_private.raw_saved(node, slot))
            if any(packed for _, packed in values):
                continue  # packed by a hook, as under checkpointing; it counts as intact
            present = [value for value, _ in values if value is not None]
            if present or not freed:
                torch_private.unpack_saved(node, slot)
        except RuntimeError as error:
            if says(error, Failure.OVERWRITTEN):
                overwritten = _named_by(str(error), present)
            elif says(error, Failure.SECOND_BACKWARD):
                freed = _needs_saved(node)
    return Saved(freed, overwritten)


def _named_by(message: str, candidates: list[torch.Tensor]) -> torch.Tensor | None:
    named = (tensor for tensor in candidates if f"{list(tensor.shape)}]" in message)
    return next(named, candidates[0] if candidates else None)


def _needs_saved(node: Any) -> bool:
    """A custom function can run again after being freed, as long as it does not ask for what it saved."""
    function = torch_private.custom_function(node)
    backward = function and function.backward
    return type(backward) is not FunctionType or "saved_tensors" in unwrapped_code(backward).co_names
