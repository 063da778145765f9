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
        on_unload(undo)
        on_unload(lambda: _once.discard(undo))
        _once.add(undo)  # last, so that an interrupt leaves it registered twice rather than never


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


class _Patched:
    """One attribute and all that wraps it. Any wrap can be taken off, in any order."""

    def __init__(self, owner: object, name: str) -> None:
        self.wraps: list[Callable[[Any], object]] = []
        self._built: dict[Callable[[Any], object], tuple[Any, object]] = {}  # what each was given, and what it made
        self._owner, self._name = owner, name
        self._original = getattr(owner, name)
        self._own = self._installed = vars(owner).get(name)  # None if it is inherited

    @property
    def is_in_place(self) -> bool:
        """False once a library has put a patch of its own on top, which must not be lost."""
        return vars(self._owner).get(self._name) is self._installed

    def rebuild(self) -> None:
        if not self.is_in_place:
            return
        wrapped, built = self._original, {}
        for wrap in self.wraps:  # a wrapper that is still around the same function stays, and so causes no recompile
            inner, outer = self._built.get(wrap, (None, None))
            built[wrap] = wrapped, outer if inner is wrapped else wrap(wrapped)
            wrapped = built[wrap][1]
        self._built, self._installed = built, wrapped if self.wraps else self._own
        if self._installed is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._installed)


_patched: dict[tuple[int, str], _Patched] = {}


def patch(owner: object, name: str, wrap: Callable[[Any], object], until: ExitStack) -> None:
    """Replace an attribute, if there is one, by `wrap(old)`. Closing `until` takes that wrapper out again."""
    if not hasattr(owner, name):
        return
    key = id(owner), name
    if key not in _patched or not _patched[key].is_in_place:
        _patched[key] = _Patched(owner, name)
    patched = _patched[key]

    def undo() -> None:
        if wrap in patched.wraps:
            patched.wraps.remove(wrap)
            patched.rebuild()
        if not patched.wraps and _patched.get(key) is patched:
            del _patched[key]

    until.callback(undo)
    patched.wraps.append(wrap)
    patched.rebuild()


def hook(register: Callable[[Any], Any], function: Callable[..., object], until: ExitStack) -> None:
    """Register a hook with torch, and count it, so that ours can be told from the user's."""
    global hooks_registered
    until.callback(register(function).remove)
    hooks_registered += 1


def default_variable(name: str, value: str) -> None:
    """Set an environment variable unless the user has."""
    if name not in os.environ:
        put(os.environ, name, value)
