"""Finds the live tensors whose gradients were asked for, layer by layer."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Module, Tensor, Thing
from ipy_torchenv.core.garbage import without_collections
from ipy_torchenv.probe.containment import held_by
from ipy_torchenv.probe.naming import name_all
from ipy_torchenv.probe.objects import ON_REQUEST, Scanner
from ipy_torchenv.probe.survey import scan_and_name


class Layer(NamedTuple):
    """A module's own parameters, or one tensor."""

    path: tuple[str, ...]  # the names of what holds it, outermost first, and its own
    tensors: dict[str, torch.Tensor]

    @property
    def name(self) -> str:
        return self.path[-1]


class Found(NamedTuple):
    layers: list[Layer]
    empty: list[str]  # the expressions that hold no tensor
    objects: list[object]  # all that was seen on the way
    skipped: list[str]


def find(asked: Mapping[str, object], variables: Mapping[str, object], incidental: Container[str] = ()) -> Found:
    """With nothing asked, those of all models, and the loose tensors that learn. None while a thread trains."""
    scanner = Scanner(ON_REQUEST)
    with torch_private.no_torch_function(), without_collections():
        roots = scanner.scan(asked)
        name_all(roots)  # as they were typed
        facts = scan_and_name(scanner, variables, asked, incidental)
    empty = [name for name in asked if name not in roots or not any(_layers_in(roots[name], set()))]
    if scanner.training:
        return Found([], empty, [], scanner.limits_met())
    starts = list(roots.values()) if asked else [*facts.models, *(leaf for leaf in facts.leaves if leaf.name)]
    seen: set[Thing] = set()
    layers = [
        Layer(path, {each.name or path[-1]: scanner.found[each.identity][0] for each in own})
        for start in starts
        for path, own in _layers_in(start, seen)
    ]
    return Found(layers, empty, [value for value, _ in scanner.found.values()], scanner.limits_met())


def _layers_in(start: Thing, seen: set[Thing]) -> Iterator[tuple[tuple[str, ...], list[Tensor]]]:
    """In the order in which they were defined, which is usually that of the forward pass."""
    pending: list[tuple[Thing, tuple[str, ...], bool]] = [(start, (), False)]
    while pending:
        thing, above, in_module = pending.pop()
        if thing in seen:
            continue
        seen.add(thing)
        path = (*above, thing.name or f"a parameter of shape {list(getattr(thing, 'shape', None) or ())}")
        if isinstance(thing, Tensor) and (thing.trainable or not in_module):
            yield path, [thing]
        elif isinstance(thing, Module) and (own := [each for each in thing.parameters.values() if each not in seen]):
            seen.update(own)
            yield path, own
        pending += [(each, path, in_module or isinstance(thing, Module)) for each in reversed(list(held_by(thing)))]
