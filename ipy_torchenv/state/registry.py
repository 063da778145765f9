"""The one place through which hooks and patches are installed, so that unloading can remove them all."""

from __future__ import annotations

import os
from collections.abc import Callable, MutableMapping
from contextlib import ExitStack
from typing import Any, TypeVar

Item = TypeVar("Item")

hooks_registered = 0

_undo = ExitStack()
_once: set[Callable[[], object]] = set()


def on_unload(undo: Callable[[], object]) -> None:
    _undo.callback(undo)


def on_unload_once(undo: Callable[[], object]) -> None:
    if undo not in _once:
        _once.add(undo)
        on_unload(undo)
        on_unload(lambda: _once.discard(undo))


def undo_all() -> None:
    """Undo everything, newest first. One failure does not stop the rest."""
    _undo.close()


def remove(items: list[Item], item: Item) -> None:
    items[:] = [other for other in items if other is not item]


def insert(items: list[Item], item: Item) -> None:
    items.append(item)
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


def patch(owner: object, name: str, wrap: Callable[[Any], object], until: ExitStack) -> None:
    """Replace an attribute, if there is one, by `wrap(old)`. Closing `until` brings the old one back."""
    if not hasattr(owner, name):
        return
    own = vars(owner).get(name)  # None if it is inherited
    new = wrap(getattr(owner, name))
    setattr(owner, name, new)

    def undo() -> None:
        if vars(owner).get(name) is new:
            delattr(owner, name) if own is None else setattr(owner, name, own)

    until.callback(undo)


def hook(register: Callable[[Any], Any], function: Callable[..., object], until: ExitStack) -> None:
    """Register a hook with torch, and count it, so that ours can be told from the user's."""
    global hooks_registered
    until.callback(register(function).remove)
    hooks_registered += 1


def default_variable(name: str, value: str) -> None:
    """Set an environment variable unless the user has."""
    if name not in os.environ:
        put(os.environ, name, value)
