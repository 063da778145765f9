"""Finds the tensors among the arguments of a torch function."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor

SEQUENCES = (tuple, list)
SHORT = 8  # a longer list that starts with a number is taken to hold numbers


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCES) and (len(value) <= SHORT or isinstance(value[0], Tensor)):
            found += tensors_in(value)
    return found
