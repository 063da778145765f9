"""Puts new objects in the place of old ones, in the containers and objects that hold them."""

from __future__ import annotations

import contextlib
from collections import OrderedDict, deque
from collections.abc import Callable
from contextlib import ExitStack
from types import CellType, FunctionType
from typing import Any

from ipy_torchenv.probe.classes import ClassView
from ipy_torchenv.probe.references import References


def replace(found: References, new: dict[int, object], undo: ExitStack) -> None:
    """`new` is keyed by the ids of the old objects. Closing `undo` puts those back."""
    if not new:
        return
    new = new | _rebuilt_tuples(found.holders, new)

    def assign(store: Callable[[Any, Any, Any], object], holder: object, key: object, old: object) -> None:
        if id(old) in new:
            undo.callback(store, holder, key, old)
            store(holder, key, new[id(old)])

    for namespace, names in found.namespaces.values():
        for name in names:
            assign(dict.__setitem__, namespace, name, namespace[name])
    views: dict[int, ClassView] = {}
    for holder in found.holders:
        cls = type(holder)
        if cls is CellType or cls is FunctionType:
            name = "cell_contents" if cls is CellType else "__defaults__"
            with contextlib.suppress(ValueError):  # a cell that is not assigned yet
                assign(setattr, holder, name, getattr(holder, name))
            continue
        view = views.get(id(cls)) or views.setdefault(id(cls), ClassView(cls))
        for name, old in view.attributes(holder).items():
            assign(view.store, holder, name, old)
        if issubclass(cls, dict):
            for key, old in list(dict.items(holder)):
                assign(dict.__setitem__, holder, key, old)
            _replace_keys(holder, new, undo)
        elif issubclass(cls, list | deque):
            base: Any = list if issubclass(cls, list) else deque
            for position, old in enumerate(list(base.__iter__(holder))):
                assign(base.__setitem__, holder, position, old)
        elif issubclass(cls, set) and any(id(old) in new for old in set.__iter__(holder)):
            undo.callback(_refill_set, holder, list(set.__iter__(holder)))
            _refill_set(holder, [new.get(id(old), old) for old in set.__iter__(holder)])


def _rebuilt_tuples(holders: list[Any], new: dict[int, object]) -> dict[int, object]:
    """A tuple cannot change, so it is replaced in turn, and then any tuple that holds it."""
    rebuilt: dict[int, object] = {}
    tuples = {id(holder): holder for holder in holders if issubclass(type(holder), tuple)}
    seen: set[int] = set()
    pending = [(old, False) for old in tuples.values()]
    while pending:
        old, are_items_done = pending.pop()
        if id(old) not in seen:
            seen.add(id(old))
            pending.append((old, True))
            pending += [(item, False) for item in tuple.__iter__(old) if id(item) in tuples]
        elif are_items_done and any(id(item) in new or id(item) in rebuilt for item in tuple.__iter__(old)):
            items = [new.get(id(item), rebuilt.get(id(item), item)) for item in tuple.__iter__(old)]
            rebuilt[id(old)] = _like(old, items)
    return rebuilt


def _like(old: Any, items: list[object]) -> object:
    try:
        return tuple.__new__(type(old), items)
    except TypeError:  # the results of `torch.max` and the like are made in C
        return type(old)(items)


def _replace_keys(table: Any, new: dict[int, object], undo: ExitStack) -> None:
    """An optimizer keeps its state by parameter."""
    base: Any = OrderedDict if issubclass(type(table), OrderedDict) else dict
    if any(id(key) in new for key in dict.keys(table)):
        entries = [(key, dict.__getitem__(table, key)) for key in base.keys(table)]
        undo.callback(_refill, base, table, entries)
        _refill(base, table, [(new.get(id(key), key), value) for key, value in entries])


def _refill(base: Any, table: Any, entries: list[tuple[object, object]]) -> None:
    base.clear(table)
    for key, value in entries:
        base.__setitem__(table, key, value)


def _refill_set(holder: Any, items: list[object]) -> None:
    set.clear(holder)
    set.update(holder, items)
