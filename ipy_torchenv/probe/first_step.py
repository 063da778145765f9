"""A quick look when an optimizer takes its first step in a cell: is anything odd enough for a whole check?"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeGuard

import torch
from torch import nn

from ipy_torchenv import torch_private
from ipy_torchenv.core import vocabulary
from ipy_torchenv.probe import tensors, values
from ipy_torchenv.probe.classes import ClassView

_MOST_ITEMS = 8  # of a container on a module: layers come first, or not at all
_HOLDERS = (list, tuple, dict, set)


def oddities(optimizer: torch.optim.Optimizer, variables: Sequence[object]) -> set[Hashable]:
    """Each is named so that the same one in a later cell is known again."""
    with torch_private.no_torch_function():
        held = [each for group in optimizer.param_groups for each in group["params"]]
        trainable = [each for each in held if each.requires_grad and each.is_leaf]
        found: set[Hashable] = set()
        if starved := tuple(id(each) for each in trainable if each.grad is None):
            found.add(("no gradient", id(optimizer), starved))
        if not trainable or any(each.grad is not None for each in held if not each.requires_grad):
            found.add(("frozen", id(optimizer)))
        for module in _modules(variables):
            found.update(_in_module(module))
        found.update(("flag", id(each)) for each in held if _has_stray_flag(vars(each)))
    return found


def has_nan(optimizer: torch.optim.Optimizer, *, has_stepped: bool) -> bool:
    """Before a step the gradients tell, and after it the weights: the gradients may have been cleared."""
    with torch_private.no_torch_function():
        held = [each for group in optimizer.param_groups for each in group["params"] if each.is_leaf]
        return bool(values.spoilt(held, of_values=has_stepped))


def _modules(variables: Sequence[object]) -> Iterable[nn.Module]:
    """Those in variables, or one attribute away as in a trainer, and their parts."""
    pending = [each for each in variables if _is_module(each)]
    for holder in variables:
        if type(holder).__module__ == "__main__" and not _is_module(holder) and not issubclass(type(holder), type):
            pending += filter(_is_module, ClassView(type(holder)).attributes(holder).values())
    seen: dict[int, nn.Module] = {}
    while pending:
        module = pending.pop()
        if id(module) not in seen and (tables := torch_private.module_tables(vars(module))):
            seen[id(module)] = module
            pending += filter(_is_module, tables[2].values())
    return seen.values()


def _in_module(module: nn.Module) -> Iterable[Hashable]:
    attributes, cls = vars(module), type(module)
    if _has_stray_flag(attributes):
        yield "flag", id(module)
    for name in attributes.keys() - torch_private.module_bookkeeping() - {"_flat_weights"}:
        if _holds_weights(attributes[name], 3):
            yield "unregistered", id(module), name
    forward = getattr(vars(cls).get("forward"), "__code__", None) if cls.__module__ == "__main__" else None
    if forward and any(name == "Parameter" or vocabulary.is_trainable_layer(name) for name in forward.co_names):
        yield "built in forward", id(cls)


def _holds_weights(value: Any, depth: int) -> bool:
    cls = type(value)
    if issubclass(cls, torch.Tensor):
        return bool(tensors.read(value, "requires_grad"))
    if cls in _HOLDERS and depth:
        items = dict.values(value) if cls is dict else value
        return any(_holds_weights(item, depth - 1) for item in islice(items, _MOST_ITEMS))
    if cls.__module__ in ("__main__", "types", "collections") and depth and not _is_module(value):
        inside = [*ClassView(cls).attributes(value).values(), *(dict.values(value) if issubclass(cls, dict) else ())]
        return _holds_weights(inside, depth)
    return _is_module(value)


def _has_stray_flag(attributes: dict[str, object]) -> bool:
    return any(name != "training" and vocabulary.is_meant_to_freeze(name) for name in values.flags(attributes))


def _is_module(value: object) -> TypeGuard[nn.Module]:
    return issubclass(type(value), nn.Module)
