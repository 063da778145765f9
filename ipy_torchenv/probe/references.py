"""The live objects through which some roots lead to tensors, for those who must replace a tensor wherever it is held.

`objects.Scanner` finds what the user has a name for. This also goes through functions and libraries' internals.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from ipy_torchenv.core.user_code import is_user_file
from ipy_torchenv.probe.classes import ClassView, ids_of, names_in
from ipy_torchenv.probe.inert import Views
from ipy_torchenv.probe.objects import CONTAINERS

_PLAIN = ids_of(str, bytes, int, float, bool, type(None))


class References:
    def __init__(self, roots: Iterable[object], *, through_globals: bool = False) -> None:
        """`through_globals` follows the global variables that the user's functions and methods mention."""
        self.tensors: list[torch.Tensor] = []
        self.holders: list[Any] = []
        self.namespaces: dict[int, tuple[dict[str, Any], set[str]]] = {}
        self._through_globals = through_globals
        self._views = Views()
        self._met: set[ClassView] = set()
        seen: dict[int, object] = {}
        pending = list(roots)
        while pending:
            value = pending.pop()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += [item for item in self._inside(value) if id(type(item)) not in _PLAIN]

    def _inside(self, value: Any) -> Iterable[object]:
        cls = type(value)
        if issubclass(cls, torch.Tensor):
            self.tensors.append(value)
            return ()
        if cls is FunctionType:
            return self._inside_function(value)
        if cls is MethodType:
            return value.__self__, value.__func__
        if cls is CellType:
            self.holders.append(value)
            with contextlib.suppress(ValueError):  # not assigned yet
                return [value.cell_contents]
            return ()
        if (view := self._views.of(cls)) is None:
            return ()
        self.holders.append(value)
        of_class = () if view in self._met else view.class_attributes.values()
        self._met.add(view)
        methods = [item for item in of_class if type(item) is FunctionType]
        return [*view.attributes(value).values(), *methods, *_items(value)]

    def _inside_function(self, function: FunctionType) -> Iterable[object]:
        if not is_user_file(function.__code__.co_filename):
            return ()
        self.holders.append(function)
        inside: list[object] = [*(function.__closure__ or ()), function.__defaults__, function.__kwdefaults__]
        if self._through_globals:
            namespace = function.__globals__
            mentioned = names_in(function.__code__) & namespace.keys()
            self.namespaces.setdefault(id(namespace), (namespace, set()))[1].update(mentioned)
            inside += [namespace[name] for name in mentioned]
        return inside


def _items(value: Any) -> list[object]:
    base: Any = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    if base is None:
        return []
    return [*dict.keys(value), *dict.values(value)] if base is dict else list(base.__iter__(value))
