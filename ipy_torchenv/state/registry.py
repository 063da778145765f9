"""The one place through which hooks and patches are installed, so that unloading can remove them all."""

from __future__ import annotations

import os
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any, TypeVar

Item = TypeVar("Item")

_undo = ExitStack()


def on_unload(undo: Callable[[], object]) -> None:
    _undo.callback(undo)


def undo_all() -> None:
    """Undo everything, newest first. One failure does not stop the rest."""
    _undo.close()


def remove(items: list[Item], item: Item) -> None:
    items[:] = [other for other in items if other is not item]


def insert(items: list[Item], item: Item, *, first: bool = False) -> None:
    items.insert(0 if first else len(items), item)
    on_unload(lambda: remove(items, item))


def put(table: MutableMapping[str, Any], key: str, value: object) -> None:
    """Set an entry. Unloading brings the old one back, unless someone has replaced ours."""
    old = {key: table[key]} if key in table else {}
    table[key] = value

    def undo() -> None:
        if table.get(key) == value:
            del table[key]
            table.update(old)

    on_unload(undo)


def default_variable(name: str, value: str) -> None:
    """Set an environment variable unless the user has."""
    if name not in os.environ:
        put(os.environ, name, value)
