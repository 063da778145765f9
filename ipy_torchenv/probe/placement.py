"""Sums up where each model's tensors are, and folds the parts that are alike."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, islice
from typing import NamedTuple

from ipy_torchenv.core.facts import Facts, Module, Optimizer, Tensor, Thing
from ipy_torchenv.core.placement import Group, ModelPlacement, Row
from ipy_torchenv.probe.outline import OUTSIDE, Held, Outline, home_device

MOST_ROWS = 200
MOST_DEPTH = 40

_ORDER = ("trainable", "frozen", "buffers", *OUTSIDE)
_LEAST_RUN = 3


def placements(outline: Outline) -> tuple[list[ModelPlacement], list[str]]:
    """One entry for each model that was asked about, or for all of them, and what was left out."""
    facts = outline.facts
    optimizers = facts.of(Optimizer)
    holders: dict[Tensor, list[Optimizer]] = {}
    for optimizer in optimizers:
        for parameter in optimizer.state:
            holders.setdefault(parameter, []).append(optimizer)
    chosen = _asked(facts) if facts.asked else _everything(outline, optimizers)
    tables = [_Table(outline, thing, holders).placement(name) for name, thing in chosen.items()]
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


def _everything(outline: Outline, optimizers: list[Optimizer]) -> dict[str, Thing]:
    facts = outline.facts
    models = [model for model in facts.models if outline.held_by(model) or not model.initialised]
    chosen: dict[str, Thing] = {model.name: model for model in models}
    owned = set[Tensor]().union(*map(outline.held_by, models))
    tensors = [*facts.stored_by_pyro.values(), *facts.leaves]  # the store first, since Pyro's optimizers have no order
    if loose := dict.fromkeys(tensor for tensor in tensors if tensor not in owned and tensor.trainable and tensor.name):
        chosen["tensors outside any model"] = Thing.holding(loose, "")
    for optimizer in optimizers:
        if orphans := [tensor for tensor in optimizer.parameters if not tensor.name]:
            chosen[f"parameters that only `{optimizer.name}` still holds"] = Thing.holding(orphans, "")
    return chosen


class _Part(NamedTuple):
    row: Row
    inside: Thing | None = None  # whose parts follow it


class _Table:
    def __init__(self, outline: Outline, root: Thing, holders: dict[Tensor, list[Optimizer]]) -> None:
        self._outline = outline
        self._root = root
        self._held = outline.held_by(root)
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
        rows = self._rows(root, name, 0) if named or not self._is_uniform(root, self._held) else ()
        mode = self._outline.mode_of(root) if not isinstance(root, Module) or root.initialised else "no"
        return ModelPlacement(name, root.type_name, mode, self._device, totals, tuple(islice(rows, MOST_ROWS + 1)))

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
                sum(t.number for t in tensors),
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
        return max(len(kinds), len(dtypes), len(devices)) <= 1 and "and" not in self._outline.mode_of(thing)

    def _rows(self, thing: Thing, name: str, depth: int) -> Iterator[Row]:
        """Made as they are asked for, since a large model may have far more than are shown."""
        parts = (
            self._part(member, name + step if thing.name else member.name, depth, thing, step)
            for step, member in self._outline.parts_of(thing).items()
        )
        for _, alike in groupby(filter(None, parts), _likeness):
            run = list(alike)
            for row, inside in run if len(run) < _LEAST_RUN else [_Part(_joined([part.row for part in run]))]:
                yield row
                if inside is not None:
                    yield from self._rows(inside, row.name, depth + 1)

    def _part(self, thing: Thing, name: str, depth: int, holder: Thing, step: str) -> _Part | None:
        held, mode = self._outline.share_of(thing, self._held), self._outline.mode_of(thing)
        if isinstance(holder, Module) and step in holder.plain:
            held = {tensor: kind for tensor, kind in held.items() if kind in OUTSIDE}
        usual_mode = "train" if getattr(holder, "training", True) else "eval"
        if thing in self._opened or not name or not (held or (isinstance(thing, Module) and mode != usual_mode)):
            return None
        row = Row(name, "" if isinstance(thing, Tensor) else thing.type_name, depth)
        if self._is_uniform(thing, held) or depth >= MOST_DEPTH:
            return _Part(replace(row, groups=self._groups(held), mode=mode))
        self._opened.add(thing)
        return _Part(row, thing)


def _likeness(part: _Part) -> object:
    """Equal for neighbours such as `blocks[0]` to `blocks[11]` that are placed alike."""
    row = part.row
    stem, _, index = row.name.removesuffix("]").rpartition("[")
    if part.inside is not None or not (row.name.endswith("]") and index.isdecimal()):
        return row.name
    return stem, row.type, row.mode, [(group.kind, group.device, group.dtype) for group in row.groups]


def _joined(rows: list[Row]) -> Row:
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
    return replace(rows[0], name=name, groups=totals, repeats=len(rows))
