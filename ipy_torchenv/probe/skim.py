"""Tells quickly whether the models in a namespace look as they did, so that most cells need no survey."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Module, Tensor, Thing
from ipy_torchenv.probe.classes import ClassView
from ipy_torchenv.probe.naming import name_all
from ipy_torchenv.probe.objects import AFTER_EACH_CELL, Scanner, registered

_ATOMS = frozenset([int, float, bool, str, type(None)])


def outline(variables: Mapping[str, object]) -> list[object]:
    """Equal for two namespaces whose models have the same names, parts, modes and placement. It holds none of them."""
    skimmer = _Skimmer()
    with torch_private.no_torch_function():
        roots = skimmer.scan({name: value for name, value in variables.items() if type(value) is not torch.Tensor})
    name_all(roots)
    modules = [thing for _, thing in skimmer.found.values() if isinstance(thing, Module)]
    inside = {each: None for module in modules for each in module.within()}
    return [
        skimmer.seen,
        [_traits(each) for each in inside],
        [(each.name, why) for each, why in skimmer.cut_short.items()],
    ]


def _traits(thing: Thing) -> object:
    if isinstance(thing, Tensor):
        return thing.name, thing.device, thing.dtype, thing.shape, thing.trainable, thing.is_parameter
    return thing.name, thing.type_name, [(step, member.name) for step, member in thing.members.items()]


class _Skimmer(Scanner):
    """Notes the plain parts of a module in a flat list, and makes facts only of the rest."""

    def __init__(self) -> None:
        super().__init__(AFTER_EACH_CELL)
        self.seen: list[object] = []
        self._met: set[int] = set()

    def _open_optimizer(self, optimizer: object, attributes: object) -> None:
        pass

    def _open_module(self, value: nn.Module, module: Module, view: ClassView, depth: int) -> None:
        bookkeeping, seen, met = torch_private.module_bookkeeping(), self.seen, self._met
        others: list[tuple[str, object]] = []
        pending: list[Any] = [value]
        for part in pending:
            own_view = self._view(type(part)) or view
            attributes = own_view.attributes_uncopied(part)
            seen += id(part), own_view.name, attributes.get("training") is False
            if id(part) in met:
                continue
            met.add(id(part))
            for name in attributes.keys() - bookkeeping:
                if type(item := attributes.get(name)) not in _ATOMS and not _is_sizes(item):
                    others.append((f"{len(seen)}.{name}", item))
            if own_view.user_defined:
                others += [(f"{len(seen)}:{name}", item) for name, item in own_view.class_attributes.items()]
            for table in torch_private.module_tables(attributes) or ():
                seen.append(None)
                for name, item in list(table.items()) if type(table) is dict else registered(type(part), table):
                    if type(item) is nn.Parameter and not item.is_nested:
                        seen += name, id(item), item.device, item.dtype, item.shape, item.requires_grad
                    elif issubclass(type(item), nn.Module):
                        seen.append(name)
                        pending.append(item)
                    else:
                        others.append((f"{len(seen)}.{name}", item))
        module.members = self._things(others, depth, 0)


def _is_sizes(item: object) -> bool:
    return type(item) is tuple and _ATOMS.issuperset(map(type, item))
