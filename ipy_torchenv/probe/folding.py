"""A scanner that leaves most of a model folded, for the views that only sum it up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Module, Optimizer, Tensor, Thing
from ipy_torchenv.probe import optimizers, steps, tensors
from ipy_torchenv.probe.census import Census, Likeness, is_plain
from ipy_torchenv.probe.classes import ClassView
from ipy_torchenv.probe.objects import Limits, Scanner


class FoldingScanner(Scanner):
    """A module stays folded, with no members, if all inside it is ordinary and nothing else leads there.

    So the ways to a tied weight, an unregistered layer or a part with a variable of its own are open as in any scan.
    """

    reads_gradients = False  # so it need not ask, after each cell, what the other threads are doing

    def __init__(self, limits: Limits) -> None:
        super().__init__(limits)
        self.wholes: dict[Tensor, Tensor] = {}  # from the sum of a folded part to that of the outermost one round it
        self._census = Census(self._view)
        self._put_off: list[tuple[nn.Module, Module, ClassView, int]] = []
        self._to_open: set[int] | None = None  # places; None until all has been seen
        self._optimizers: list[tuple[Optimizer, dict[str, Any]]] = []
        self._extras: list[tuple[int, Thing]] = []
        self._folded: dict[Module, tuple[int, Module]] = {}  # its place, and the outermost folded one round it
        self._sums: dict[Module, dict[Likeness, Tensor]] = {}
        self._parts: dict[Module, dict[str, Thing]] = {}

    def finish(self) -> None:
        self._to_open = self._holders_of_anything_odd()
        for value, module, view, depth in self._put_off:
            self._open_module(value, module, view, depth)
        self.scan({})

    def single_out(self, held: Iterable[torch.Tensor]) -> None:
        """Gives each a fact and a name of its own."""
        for tensor in held:
            self.tensor(tensor)

    def tensors_of(self, module: Module) -> tuple[list[Tensor], list[Tensor]]:
        """Its own parameters and buffers or, if it is folded, the sums of all inside it."""
        if module not in self._folded:
            return [*module.parameters.values()], [*module.buffers.values()]
        sums = self._sums_of(module).items()
        return [each for key, each in sums if key[2] is not None], [each for key, each in sums if key[2] is None]

    def modes_of(self, module: Module) -> set[bool]:
        if module in self._folded:
            return self._census.modes(self._folded[module][0])
        return {module.training} if module.initialised else set()

    def parts_of(self, thing: Thing) -> Mapping[str, Thing]:
        """Its members. Those of a folded module are made now, and are folded in turn."""
        if not (isinstance(thing, Module) and thing in self._folded):
            return thing.members
        if thing not in self._parts:
            self._parts[thing] = self._unfolded(thing)
        return self._parts[thing]

    def add_optimizers(self) -> None:
        """Gives each the parameters that are in no folded module, and the sums of its state."""
        outermost: dict[int, Module] = {}
        for module, (place, _) in self._folded.items() if self._optimizers else ():
            outermost |= dict.fromkeys(self._census.stretch(place), module)
        positions, likenesses = self._census.positions, self._census.likenesses

        def fact_of(parameter: torch.Tensor) -> Tensor:
            position = positions.get(id(parameter), -1)
            likeness = position in outermost and likenesses[position]
            return self._sums_of(outermost[position])[likeness] if likeness else self.tensor(parameter)

        for optimizer, attributes in self._optimizers:
            held = (each for parameters, _ in optimizers.groups(attributes) for each in parameters)
            optimizer.parameters = [self.tensor(each) for each in held if positions.get(id(each)) not in outermost]
            kept: dict[Tensor, dict[int, torch.Tensor]] = {}
            for parameter, state in optimizers.state(attributes):
                kept.setdefault(fact_of(parameter), {}).update({id(each): each for each in state.values()})
            optimizer.state = {owner: self._summed(state) for owner, state in kept.items()}

    def _open_module(self, value: nn.Module, module: Module, view: ClassView, depth: int) -> None:
        census = self._census
        if self._to_open is None:
            known = len(census.extras)
            if id(value) in census.places or census.enter(value, depth):
                self._put_off.append((value, module, view, depth))
                found = ((each.place, self._thing(each.value, each.depth, 0)) for each in census.extras[known:])
                self._extras += [(place, thing) for place, thing in found if thing is not None]
                return
        elif (place := census.places.get(id(value))) is not None and place not in self._to_open:
            self._fold(module, place, module)
            return
        super()._open_module(value, module, view, depth)

    def _open_optimizer(self, optimizer: Optimizer, attributes: dict[str, Any]) -> None:
        self._optimizers.append((optimizer, attributes))

    def _holders_of_anything_odd(self) -> set[int]:
        census = self._census
        matters = {thing: any(map(self._matters, thing.within())) for thing in {thing for _, thing in self._extras}}
        holders = [
            *(place for place, thing in self._extras if matters[thing]),
            *(census.parent(census.places[key]) for key in self.found if key in census.places),
            *census.holders_of_odd_tensors([*self.found, *self._shards]),
        ]
        found: set[int] = set()
        for place in holders:
            while place >= 0 and place not in found:
                found.add(place)
                place = census.parent(place)
        return found

    def _matters(self, thing: Thing) -> bool:
        return type(thing) is not Thing or thing in self.cut_short

    def _fold(self, module: Module, place: int, outermost: Module) -> None:
        module.training = self._census.is_training(place)
        self._folded[module] = place, outermost

    def _sums_of(self, module: Module) -> dict[Likeness, Tensor]:
        if module not in self._sums:
            place, outermost = self._folded[module]
            self._sums[module] = self._sums_in(self._census.stretch(place), None if outermost is module else outermost)
        return self._sums[module]

    def _sums_in(self, positions: range, outermost: Module | None) -> dict[Likeness, Tensor]:
        sums = {key: tensors.describe_alike(*key, sizes) for key, sizes in self._census.sizes(positions).items()}
        if outermost is not None:
            self.wholes |= {each: self._sums_of(outermost)[key] for key, each in sums.items()}
        return sums

    def _unfolded(self, module: Module) -> dict[str, Thing]:
        census, (place, outermost) = self._census, self._folded[module]
        value, stretch = census.modules[place], census.stretch(place)
        own_view = self._view(type(value))
        tables = torch_private.module_tables(own_view.attributes_uncopied(value) if own_view else {}) or ()
        parts: dict[str, Thing] = {}
        # What another thread has added meanwhile is in no table, and is passed by.
        for step, item in (pair for table in tables for pair in steps.registered(type(value), table)):
            if (inner := census.places.get(id(item))) is not None and census.parent(inner) == place:
                view = self._view(type(item))
                part = parts[step] = Module(view.name if view else "")
                self._fold(part, inner, outermost)
            elif (position := census.positions.get(id(item), -1)) in stretch:
                for single in self._sums_in(range(position, position + 1), outermost).values():
                    parts[step], single.shape = single, tensors.shape_of(item)
        for step, each in parts.items():
            each.name, each.parent = module.name + step, module
        return parts

    def _summed(self, state: Mapping[int, torch.Tensor]) -> dict[str, Tensor]:
        alike: dict[object, list[torch.Tensor]] = {}
        for key, each in state.items():
            likeness = is_plain(each) and (each.device, each.dtype, each.ndim > 0)  # a step counter has no shape
            alike.setdefault(likeness or key, []).append(each)
        sums: dict[str, Tensor] = {}
        for first, *others in alike.values():
            fact = sums[str(len(sums))] = tensors.describe(first, "Tensor")
            elements = sum(map(torch_private.TENSOR_BASE.numel, others))
            fact.number += len(others)
            fact.elements += elements
            fact.nbytes += elements and elements * first.dtype.itemsize
        return sums
