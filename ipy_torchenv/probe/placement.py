"""Sums up where each model's tensors are, and folds the parts that are alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby

from ipy_torchenv.core.facts import Facts, Module, Optimizer, Tensor, Thing
from ipy_torchenv.core.placement import Group, ModelPlacement, Row

MOST_ROWS = 200
MOST_DEPTH = 40

_ORDER = ("trainable", "frozen", "buffers", "unregistered", "attributes")

Held = dict[Tensor, str]  # each tensor once, with its kind


def placements(facts: Facts) -> tuple[list[ModelPlacement], list[str]]:
    """One entry for each model that was asked about, or for all of them, and what was left out."""
    optimizers = [optimizer for optimizer in facts.of(Optimizer) if not optimizer.local]
    holders: dict[Tensor, list[Optimizer]] = {}
    for optimizer in optimizers:
        for parameter in optimizer.state:
            holders.setdefault(parameter, []).append(optimizer)
    tables = []
    for name, thing in (_asked(facts) if facts.asked else _everything(facts, optimizers)).items():
        tables.append(_Table(thing, holders).placement(name))
    skipped = [
        f"all but the first {MOST_ROWS} parts of `{table.name}`; name a part to see it"
        for table in tables
        if len(table.rows) > MOST_ROWS
    ]
    return [replace(table, rows=table.rows[:MOST_ROWS]) for table in tables], skipped


def _asked(facts: Facts) -> dict[str, Thing]:
    chosen: dict[str, Thing] = {}
    for name, thing in facts.asked.items():
        if isinstance(thing, Module | Tensor):
            chosen[name] = thing
        elif isinstance(thing, Optimizer):
            chosen[name] = Thing.holding(thing.parameters, thing.type_name)
        else:
            inside = [module for module in thing.within() if isinstance(module, Module)]
            inner = {child for module in inside for child in module.children.values()}
            chosen |= {module.name: module for module in inside if module not in inner}
            if loose := thing.contents(Tensor):
                chosen[name] = Thing.holding(loose, thing.type_name)
    return chosen


def _everything(facts: Facts, optimizers: list[Optimizer]) -> dict[str, Thing]:
    models = [model for model in facts.models if held_by(model) or not model.initialised]
    chosen: dict[str, Thing] = {model.name: model for model in models}
    owned = set[Tensor]().union(*map(held_by, models))
    tensors = [*facts.stored_by_pyro.values(), *facts.leaves]  # the store first, since Pyro's optimizers have no order
    if loose := dict.fromkeys(tensor for tensor in tensors if tensor not in owned and tensor.trainable and tensor.name):
        chosen["tensors outside any model"] = Thing.holding(loose, "")
    for optimizer in optimizers:
        if orphans := [tensor for tensor in optimizer.parameters if not tensor.name]:
            chosen[f"parameters that only `{optimizer.name}` still holds"] = Thing.holding(orphans, "")
    return chosen


def _own_kind(tensor: Tensor) -> str:
    return "trainable" if tensor.trainable else "frozen" if tensor.is_parameter else "tensors"


def held_by(thing: Thing) -> Held:
    if not isinstance(thing, Module):
        return {tensor: _own_kind(tensor) for tensor in thing.contents(Tensor)}
    if thing.held is None:
        thing.held = _held_by_module(thing)
    return thing.held


def _held_by_module(thing: Module) -> Held:
    held = {tensor: "buffers" for module in thing.tree for tensor in module.buffers.values()}
    held |= {tensor: "trainable" if tensor.requires_grad else "frozen" for tensor in thing.all_parameters}
    modules, seen = list(thing.tree), set(thing.tree)
    for module in modules:
        for attribute in module.plain.values():
            for tensor in attribute.contents(Tensor):
                held.setdefault(tensor, "unregistered" if tensor.trainable else "attributes")
            for hidden in attribute.contents(Module):
                if hidden not in seen and thing not in hidden.tree:  # not a reference back to its owner
                    for tensor in hidden.all_tensors:
                        held.setdefault(tensor, "unregistered")
                    modules += [inner for inner in hidden.tree if inner not in seen]
                    seen.update(hidden.tree)
    return held


def share_of(part: Thing, held: Held) -> Held:
    """Those of a model's tensors that are in one of its parts."""
    if isinstance(part, Module) and part.held is held:
        return held
    below = [tensor for module in part.contents(Module) for tensor in held_by(module)]
    return {tensor: held[tensor] for tensor in [*below, *part.contents(Tensor)] if tensor in held}


def mode_of(thing: Thing) -> str:
    modes = {inner.training for module in thing.contents(Module) for inner in module.tree if inner.initialised}
    return " and ".join(word for word, is_training in (("train", True), ("eval", False)) if is_training in modes)


def home_device(held: Held) -> str:
    """Where most of a model's own bytes are."""
    if len(devices := {tensor.device for tensor in held}) == 1:
        return devices.pop()
    weights: Counter[str] = Counter()
    registered = [tensor for tensor, kind in held.items() if kind not in ("unregistered", "attributes")]
    for tensor in registered or held:
        weights[tensor.device] += tensor.nbytes + 1
    return max(weights, key=weights.__getitem__, default="")


class _Table:
    def __init__(self, root: Thing, holders: dict[Tensor, list[Optimizer]]) -> None:
        self._root = root
        self._held = held_by(root)
        self._optimizers = dict.fromkeys(
            each for tensor, own in holders.items() if tensor in self._held for each in own
        )
        self._device = home_device(self._held)
        self._opened = {root}

    def placement(self, name: str) -> ModelPlacement:
        root = self._root
        totals = self._groups(self._held)
        # Pyro has an optimizer for each parameter, in a dict by that parameter.
        by_name: dict[str, list[Optimizer]] = {}
        for optimizer in self._optimizers:
            by_name.setdefault(optimizer.name.partition("[<key ")[0], []).append(optimizer)
        for optimizers_name, optimizers in by_name.items():
            totals += self._state(optimizers_name, optimizers)
        named = not isinstance(root, Module) and all(tensor.name for tensor in root.contents(Tensor))
        rows = self._rows(root, name, 0) if named or not self._is_uniform(root, self._held) else []
        mode = mode_of(root) if not isinstance(root, Module) or root.initialised else "no"
        return ModelPlacement(name, root.type_name, mode, self._device, totals, tuple(rows))

    def _state(self, name: str, optimizers: list[Optimizer]) -> tuple[Group, ...]:
        behind = {tensor for optimizer in optimizers for _, tensor in optimizer.left_behind()}
        states = (state for optimizer in optimizers for owner, state in optimizer.state.items() if owner in self._held)
        state = [tensor for each in states for tensor in each.values()]
        groups = self._groups(dict.fromkeys(state, f"{name} state"))
        wrong = {(tensor.device, tensor.dtype) for tensor in state if tensor in behind}
        return tuple(replace(group, misplaced=(group.device, group.dtype) in wrong) for group in groups)

    def _groups(self, held: Held) -> tuple[Group, ...]:
        alike: dict[tuple[str, str, str], list[Tensor]] = {}
        for tensor, kind in held.items():
            alike.setdefault((kind, tensor.device, tensor.dtype), []).append(tensor)
        groups = [
            Group(
                *key,
                len(tensors),
                sum(t.elements for t in tensors),
                sum(t.nbytes for t in tensors),
                key[1] != self._device,
                any(t.is_shard for t in tensors),
            )
            for key, tensors in alike.items()
        ]
        rank = {kind: position for position, kind in enumerate(_ORDER)}
        return tuple(sorted(groups, key=lambda group: (rank.get(group.kind, len(rank)), group.misplaced)))

    def _is_uniform(self, thing: Thing, held: Held) -> bool:
        """A batch norm's integer counter and a cached tensor on the right device are no reason to open a part."""
        kinds = set(held.values()) - {"buffers", "attributes"}
        dtypes = {tensor.dtype for tensor, kind in held.items() if kind in kinds}
        devices = {tensor.device for tensor in held}
        return max(len(kinds), len(dtypes), len(devices)) <= 1 and "and" not in mode_of(thing)

    def _rows(self, thing: Thing, name: str, depth: int) -> list[Row]:
        parts = [
            rows
            for step, member in thing.members.items()
            if (rows := self._part(member, member.name if not thing.name else name + step, depth, thing, step))
        ]
        return [row for run in _runs(parts) for row in run]

    def _part(self, thing: Thing, name: str, depth: int, holder: Thing, step: str) -> list[Row]:
        held = share_of(thing, self._held)
        is_plain = isinstance(holder, Module) and step in holder.plain
        if is_plain:
            held = {tensor: kind for tensor, kind in held.items() if kind in ("unregistered", "attributes")}
        odd_mode = isinstance(thing, Module) and mode_of(thing) != (
            "train" if getattr(holder, "training", True) else "eval"
        )
        if thing in self._opened or not name or not (held or odd_mode):
            return []
        row = Row(name, "" if isinstance(thing, Tensor) else thing.type_name, depth, (), mode_of(thing))
        if self._is_uniform(thing, held) or depth >= MOST_DEPTH:
            return [replace(row, groups=self._groups(held))]
        self._opened.add(thing)
        return [replace(row, mode=""), *self._rows(thing, name, depth + 1)]


def _runs(parts: list[list[Row]]) -> Iterator[list[Row]]:
    """Folds neighbours such as `blocks[0]` to `blocks[11]` that are placed alike."""

    def likeness(part: list[Row]) -> object:
        row = part[0]
        stem, _, index = row.name.removesuffix("]").rpartition("[")
        if len(part) > 1 or not (row.name.endswith("]") and index.isdecimal()):
            return row.name
        return stem, row.type, row.mode, [(group.kind, group.device, group.dtype) for group in row.groups]

    for _, alike in groupby(parts, likeness):
        run = list(alike)
        if len(run) < 3:
            yield from run
            continue
        rows = [part[0] for part in run]
        totals = tuple(
            replace(
                groups[0],
                tensors=sum(group.tensors for group in groups),
                elements=sum(group.elements for group in groups),
                nbytes=sum(group.nbytes for group in groups),
            )
            for groups in zip(*(row.groups for row in rows), strict=True)
        )
        name = f"{rows[0].name[:-1]}…{rows[-1].name.rpartition('[')[2]}"
        yield [replace(rows[0], name=name, groups=totals, repeats=len(rows))]
