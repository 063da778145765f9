"""Reads objects and their classes without running a property, `__getattr__` or `__class__`.

A class is known by its id or compared with `is`: `==`, `in`, a set and `cls.name` would all ask its metaclass.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import tee
from types import CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from ipy_torchenv.core.facts import Code
from ipy_torchenv.core.user_code import is_user_module
from ipy_torchenv.probe.places import place


def _of_type(cls: type, name: str) -> Any:
    return type.__dict__[name].__get__(cls)


class ClassView:
    def __init__(self, cls: type) -> None:
        self.name: str = name_of(cls)
        self.module = module_of(cls)
        self.user_defined = is_user_module(self.module)
        self.bases: tuple[type, ...] = _of_type(cls, "__mro__")

    def attributes(self, instance: object) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for name, descriptor in self._storage.items():
            with contextlib.suppress(AttributeError, TypeError):  # an empty slot
                value = descriptor.__get__(instance)
                if name != "__dict__":
                    found[name] = value
                else:
                    found.update(by_name(value))
        return found

    def attributes_uncopied(self, instance: object) -> dict[str, Any]:
        """The object's own `__dict__` where that is all, which another thread may be changing."""
        if self._only_dict is not None and type(own := self._only_dict.__get__(instance)) is dict:
            return own
        return self.attributes(instance)

    def store(self, instance: object, name: str, value: object) -> None:
        """Replaces one of `attributes`, past any `__setattr__`."""
        if name in self._storage:
            with contextlib.suppress(AttributeError):  # read-only, as the fields of a C type are
                self._storage[name].__set__(instance, value)
        else:
            dict.__setitem__(self._storage["__dict__"].__get__(instance), name, value)

    @cached_property
    def class_attributes(self) -> Mapping[str, Any]:
        """What the user's own classes among its bases define."""
        own = [base for base in reversed(self.bases) if is_user_module(module_of(base))]
        return {name: value for base in own for name, value in _of_type(base, "__dict__").items() if type(name) is str}

    @cached_property
    def methods(self) -> dict[str, Code]:
        functions = {name: value for name, value in self.class_attributes.items() if type(value) is FunctionType}
        codes = {name: unwrapped_code(function) for name, function in functions.items()}
        return {name: place(code, code.co_firstlineno) for name, code in codes.items()}

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """Those of a named tuple."""
        fields = inherited(self.bases[0], "_fields")
        return fields if type(fields) is tuple and all(type(name) is str for name in fields) else ()

    @cached_property
    def _only_dict(self) -> Any:
        return self._storage.get("__dict__") if len(self._storage) == 1 else None

    @cached_property
    def _storage(self) -> dict[str, Any]:
        return {
            name: descriptor
            for base in reversed(self.bases)
            for name, descriptor in _of_type(base, "__dict__").items()
            if (name == "__dict__" and type(descriptor) is GetSetDescriptorType)
            or (type(descriptor) is MemberDescriptorType and (name == "__dict__" or not name.startswith("__")))
        }


def name_of(cls: type) -> str:
    name: str = _of_type(cls, "__name__")
    return name


def inherited(cls: type, name: str) -> Any:
    """What the class or its nearest base defines under this name, unbound; None if none does."""
    tables = (_of_type(base, "__dict__") for base in _of_type(cls, "__mro__"))
    return next((table[name] for table in tables if name in table), None)


def derives_from(cls: type, bases: Iterable[type]) -> bool:
    """As `issubclass`, which hashes the class if a base is abstract."""
    return any(type.__subclasscheck__(base, cls) for base in bases)


def ids_of(*classes: type) -> frozenset[int]:
    return frozenset(map(id, classes))


def classes_of(values: Iterable[object]) -> dict[int, type]:
    """By id. It takes no step in Python, since there may be millions, mostly of one class."""
    classes = map(type, values)
    if (first := next(classes, None)) is None:
        return {}
    for_keys, others = tee(filter(partial(operator.is_not, first), classes))
    return {id(first): first} | dict(zip(map(id, for_keys), others, strict=True))


def attributes_of(instance: object) -> dict[str, Any]:
    """As `vars`, but a copy."""
    return ClassView(type(instance)).attributes(instance)


def entries(table: Any) -> list[tuple[Any, Any]]:
    """Those of a dict, past its class's own methods; none for anything else."""
    return list(dict.items(table)) if issubclass(type(table), dict) else []


def by_name(table: Any) -> dict[str, Any]:
    return {key: value for key, value in entries(table) if type(key) is str}


def unwrapped_code(function: FunctionType) -> CodeType:
    seen = set()
    while type(inner := vars(function).get("__wrapped__")) is FunctionType and inner not in seen:
        seen.add(inner)
        function = inner
    return function.__code__


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that it mentions, also in the functions within it."""
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def module_of(cls: type) -> str:
    try:
        module = _of_type(cls, "__module__")
    except AttributeError:
        return "__main__"
    return module if type(module) is str else "builtins"
