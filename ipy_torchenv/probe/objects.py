"""Finds the tensors, models and optimizers behind some variables, through containers and the user's own objects."""

from __future__ import annotations

import keyword
import sys
import types
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import torch
from torch import nn

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Module, Optimizer, Tensor, Thing, index_step
from ipy_torchenv.probe import tensors, threads
from ipy_torchenv.probe.classes import ClassView


class Limits(NamedTuple):
    items: int  # of one container
    objects: int  # containers and plain objects in all
    library_depth: int = 2  # enough for `loader.dataset.tensors`, and stops short of all that a figure holds


EVERYTHING = Limits(200_000, 400_000, 6)  # for a move and for memory, where a missed tensor matters
ON_REQUEST = Limits(20_000, 200_000)
AFTER_EACH_CELL = Limits(1_000, 10_000)  # a replay buffer must not make every cell slow

MOST_DEPTH = 64

_INERT_FACTOR = 100  # numbers and strings are that much quicker to pass over
_FEW = 100  # items, of which each may be worth a name though it is empty
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_INERT = (
    *(str, bytes, bytearray, int, float, complex, range, type, types.NoneType, property, staticmethod, classmethod),
    *(types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.GeneratorType),
    *(types.FrameType, types.TracebackType, BaseException, torch.dtype, torch.device, torch.autograd.graph.Node),
)
_INERT_PACKAGES = frozenset(
    ["IPython", "ipykernel", "ipy_torchenv", "logging", "matplotlib", "numpy", "pandas", "pathlib", "traitlets"]
)
_BY_POSITION = (nn.Sequential, nn.ModuleList, nn.ParameterList)
_BY_MODE = (*nn.Dropout.__bases__, *nn.BatchNorm1d.__bases__)
_FREEZING = ("requires_grad", "require_grad", "requires_grad_", "trainable")
_BY_KEY = (nn.ModuleDict, nn.ParameterDict)
_USUAL_STEPS = {"weight": ".weight", "bias": ".bias"}


class Scanner:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._opened = 0
        self.found: dict[int, tuple[Any, Thing]] = {}  # holds each object, so that no id is reused meanwhile
        self.leaves: list[Tensor] = []
        self.cut_short: dict[Thing, str] = {}
        self.training = threads.training()
        self._shards = torch_private.shards_of_gathered()
        self._classes: dict[int, ClassView | None] = {}
        self._pending: deque[tuple[Any, Thing, ClassView, int, int]] = deque()

    def scan(self, variables: Mapping[str, object]) -> dict[str, Thing]:
        roots = self._things(variables.items(), 0, 0)
        while self._pending:
            self._open(*self._pending.popleft())
        return roots

    def tensor(self, value: torch.Tensor) -> Tensor:
        if self._shards:
            value = self._shards.get(id(value), value)
        known: Any = self.found.get(id(value))
        if known is not None:
            return known[1]  # type: ignore[no-any-return]
        cls = type(value)
        view = None if cls is nn.Parameter else self._view(cls)
        name = view.name if view else "Parameter" if cls is nn.Parameter else "Tensor"
        fact = tensors.describe(value, name, is_busy=self.training is not None and self.training.covers(value))
        if fact.requires_grad and fact.is_leaf:
            fact.place = len(self.leaves)
            self.leaves.append(fact)
        self.found[id(value)] = value, fact
        return fact

    def _view(self, cls: type) -> ClassView | None:
        if id(cls) not in self._classes:
            view = ClassView(cls)
            self._classes[id(cls)] = None if is_inert(cls, view) else view
        return self._classes[id(cls)]

    def _things(self, items: Iterable[tuple[str, object]], depth: int, library_depth: int) -> dict[str, Thing]:
        return {step: thing for step, value in items if (thing := self._thing(value, depth, library_depth)) is not None}

    def _thing(self, value: Any, depth: int, library_depth: int) -> Thing | None:
        cls = type(value)
        if (view := self._view(cls)) is None:
            return None
        if id(value) in self.found:
            return self.found[id(value)][1]
        if issubclass(cls, torch.Tensor):
            return self.tensor(value)
        kind = Module if issubclass(cls, nn.Module) else Optimizer if issubclass(cls, torch.optim.Optimizer) else Thing
        thing = kind(view.name, id(value))
        thing.is_container, thing.user_defined = issubclass(cls, CONTAINERS), view.user_defined
        if kind is not Thing or view.user_defined:
            library_depth = 0
        elif not thing.is_container and cls is not types.SimpleNamespace:
            library_depth += 1
        if library_depth > self._limits.library_depth:
            return None
        thing.user_defined |= cls is types.SimpleNamespace
        self.found[id(value)] = value, thing
        self._pending.append((value, thing, view, depth + 1, library_depth))
        return thing

    def _open(self, value: Any, thing: Thing, view: ClassView, depth: int, library_depth: int) -> None:
        if depth > MOST_DEPTH:
            self.cut_short[thing] = f"what is nested more than {MOST_DEPTH} deep"
        elif isinstance(thing, Module):
            self._open_module(value, thing, view, depth)
        elif isinstance(thing, Optimizer):
            self._open_optimizer(thing, view.attributes(value))
        elif self._opened >= self._limits.objects:
            self.cut_short[thing] = f"what lies beyond the first {self._limits.objects:,} objects"
        else:
            self._opened += 1
            items = self._items(value, thing, view) if thing.is_container else []
            attributes = [(f".{name}", item) for name, item in view.attributes(value).items()]
            thing.members = self._things([*attributes, *items], depth, library_depth)

    def _items(self, value: Any, thing: Thing, view: ClassView) -> list[tuple[str, object]]:
        base: Any = next(base for base in CONTAINERS if issubclass(type(value), base))
        try:
            if self._is_inert(value, base):
                return []
            pairs = list(
                islice(dict.items(value) if base is dict else enumerate(base.__iter__(value)), self._limits.items)
            )
        except RuntimeError:
            self.cut_short[thing] = "what another thread was changing"
            return []
        if base.__len__(value) > self._limits.items:
            self.cut_short[thing] = f"all but the first {self._limits.items:,} items"
        if base is tuple and len(view.fields) == len(pairs):
            return [(f".{name}", item) for name, (_, item) in zip(view.fields, pairs, strict=True)]
        return [(_key_step(key, position), item) for position, (key, item) in enumerate(pairs)]

    def _is_inert(self, container: Any, base: Any) -> bool:
        """Whether it holds only numbers and strings, or rows of them. That is known without a step in Python."""

        def items() -> Iterable[Any]:
            return dict.values(container) if base is dict else base.__iter__(container)

        most = _INERT_FACTOR * self._limits.items
        if base.__len__(container) > most:
            return False
        kinds = set(map(type, items()))
        if base.__len__(container) > _FEW and (kinds <= {list, tuple} or kinds == {dict}):
            inner = chain.from_iterable(map(dict.values, items()) if kinds == {dict} else items())
            kinds = set(map(type, islice(inner, most)))
            kinds |= {list} if any(True for _ in islice(inner, 1)) else set()
        return not any(map(self._view, kinds))

    def _open_module(self, value: nn.Module, module: Module, view: ClassView, depth: int) -> None:
        # A model may have 10,000 of these, most with two parameters and nothing else.
        cls, attributes, bookkeeping = type(value), view.attributes_uncopied(value), torch_private.module_bookkeeping()
        tables = torch_private.module_tables(attributes)
        module.initialised = tables is not None
        module.training = attributes.get("training") is not False
        if issubclass(cls, _BY_MODE):
            module.mode_matters = bool(attributes.get("p") or attributes.get("track_running_stats"))
        members: dict[str, Thing] = {}
        if tables is not None:
            parameters, buffers, children = tables
            if type(parameters) is not dict or parameters:
                members |= (own := self._registered_tensors(cls, parameters))
                module.parameters = own
            if type(buffers) is not dict or buffers:
                members |= (own := self._registered_tensors(cls, buffers))
                module.buffers = own
            if type(children) is not dict or children:
                parts = self._things(registered(cls, children), depth, 0)
                module.children = {step: thing for step, thing in parts.items() if isinstance(thing, Module)}
                members |= module.children
        others = {
            name: item
            for name, item in list(attributes.items())
            if name not in bookkeeping and type(item) is not int and type(name) is str
        }
        if others or view.class_attributes:
            self._add_plain(module, view, others, depth)
            members |= module.plain
        module.members = members

    def _registered_tensors(self, owner: type, table: Any) -> dict[str, Tensor]:
        return {
            step: self.tensor(item) for step, item in registered(owner, table) if issubclass(type(item), torch.Tensor)
        }

    def _add_plain(self, module: Module, view: ClassView, attributes: dict[str, Any], depth: int) -> None:
        checkpoint = attributes.get("gradient_checkpointing") is True and attributes.get("_gradient_checkpointing_func")
        module.is_reentrant = type(checkpoint) is partial and checkpoint.keywords.get("use_reentrant") is True
        module.flags = {name: item for name in _FREEZING if type(item := attributes.get(name)) is bool}
        module.methods = view.methods
        shared = {
            name: item
            for name, item in view.class_attributes.items()
            if issubclass(type(item), (nn.Module, torch.Tensor, list))
        }
        module.plain = self._things(((f".{name}", item) for name, item in (shared | attributes).items()), depth, 0)

    def _open_optimizer(self, optimizer: Optimizer, attributes: dict[str, Any]) -> None:
        groups = attributes.get("param_groups")
        for group in groups if type(groups) is list else ():
            held = _as_dict(group).get("params")
            parameters = list(map(self.tensor, filter(_is_tensor, held if type(held) is list else ())))
            optimizer.parameters += parameters
            if type(rate := _as_dict(group).get("lr")) in (int, float):
                optimizer.rates |= dict.fromkeys(parameters, float(rate or 0))
        for parameter, state in _entries(attributes.get("state")):
            if _is_tensor(parameter):
                kept = {key: self.tensor(item) for key, item in _as_dict(state).items() if _is_tensor(item)}
                optimizer.state[self.tensor(parameter)] = kept


def is_inert(cls: type, view: ClassView) -> bool:
    """Whether objects of this class are not worth opening."""
    return any(type.__subclasscheck__(base, cls) for base in _INERT) or view.module.partition(".")[0] in _INERT_PACKAGES


def pyro_store() -> object:
    """None unless the user has imported Pyro."""
    module = sys.modules.get("pyro.poutine.runtime")
    return vars(module).get("_PYRO_PARAM_STORE") if module else None


def pyro_parameters() -> dict[str, object]:
    """Pyro's global store, by the call that reads each entry."""
    stored = _as_dict(getattr(pyro_store(), "_params", None))
    return {f"pyro.param({index_step(name)[1:-1]})": value for name, value in stored.items()}


def _is_tensor(value: object) -> bool:
    return issubclass(type(value), torch.Tensor)


def _entries(table: Any) -> list[tuple[Any, Any]]:
    return list(dict.items(table)) if issubclass(type(table), dict) else []


def _as_dict(table: Any) -> dict[str, Any]:
    return {key: value for key, value in _entries(table) if type(key) is str}


def _key_step(key: object, position: int) -> str:
    if type(key) is str or type(key) is int:
        return index_step(key)
    parts = key if type(key) is tuple else (key,)
    is_literal = all(type(part) in (str, int, float, bool, types.NoneType) for part in parts)
    return f"[{key!r}]" if is_literal else f"[<key {position}>]"


def registered(owner: type, table: Any) -> list[tuple[str, Any]]:
    is_scripted = not issubclass(type(table), dict) and issubclass(owner, torch.jit.ScriptModule)
    entries = list(table.items()) if is_scripted else _entries(table)
    if issubclass(owner, _BY_KEY):
        return [(_registered_step(owner, str(name), item), item) for name, item in entries]
    return [(_USUAL_STEPS.get(name) or _registered_step(owner, str(name), item), item) for name, item in entries]


def _registered_step(owner: type, name: str, item: object) -> str:
    if name.isdecimal() and issubclass(owner, _BY_POSITION):
        return f"[{name}]"
    if issubclass(owner, _BY_KEY):
        return index_step(name)
    if name.isidentifier() and not keyword.iskeyword(name):
        return f".{name}"
    kind = "parameter" if issubclass(type(item), nn.Parameter) else "buffer" if _is_tensor(item) else "submodule"
    return f".get_{kind}({index_step(name)[1:-1]})"
