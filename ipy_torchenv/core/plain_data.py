"""Turns results into what JSON holds."""

from __future__ import annotations

from dataclasses import fields, is_dataclass
from typing import Any


def as_dict(record: Any) -> dict[str, Any]:
    """Of a dataclass or a named tuple, and of those inside it."""
    names = [each.name for each in fields(record)] if is_dataclass(record) else record._fields
    return {name: _plain(getattr(record, name)) for name in names}


def _plain(value: Any) -> Any:
    if is_dataclass(value) or hasattr(value, "_fields"):
        return as_dict(value)
    return list(map(_plain, value)) if isinstance(value, tuple | list) else value
