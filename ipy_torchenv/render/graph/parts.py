"""Folds ops into a tree of parts: modules, repeats, and runs of other ops."""

from __future__ import annotations

import re
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Literal

from ipy_torchenv.core import repeats
from ipy_torchenv.core.facts import Module, Tensor, Thing
from ipy_torchenv.core.trace import Op
from ipy_torchenv.render.graph import calls

MOST_CHILDREN = 24
_ENDS = 6  # parts that stay in view at each end of a list that is longer
_LEAST_TIMES, _LEAST_PLAIN_OPS = 3, 12
_MOST_NESTING = 3


@dataclass(eq=False, repr=False)
class Part:
    kind: Literal["op", "run", "module", "steps", "stack", "stretch"]  # a stack repeats with other weights each time
    ops: list[Op]
    children: list[Part] = field(default_factory=list)
    modules: list[Module] = field(default_factory=list)  # more than one if it stands for a part of each in a stack
    times: int = 1
    same: Hashable = None  # equal for two calls of one module, or two passes through one loop
    alike: Hashable = None  # equal also for two blocks of one stack

    @cached_property
    def leaves(self) -> list[Tensor]:
        return list(dict.fromkeys(leaf for op in self.ops for leaf in op.leaves))

    @cached_property
    def results(self) -> list[Tensor]:
        return [result for op in self.ops for result in op.results]

    @cached_property
    def is_layer(self) -> bool:
        return bool(self.modules) and calls.is_layer(self.modules[0])


def fold(ops: Sequence[Op], paths: dict[Op, calls.Path], singled_out: Container[Thing]) -> list[Part]:
    """What is singled out is never one of a stack."""

    def level(ops: Sequence[Op], depth: int) -> list[Part]:
        parts: list[Part] = []
        for inside, run in groupby(ops, lambda op: paths[op][depth : depth + 1]):
            members = list(run)
            if inside:
                parts.append(_module(inside[0].module, members, level(members, depth + 1), singled_out))
            else:
                parts += [_op(op, singled_out) for op in members]
        return _with_repeats(parts)

    return _grouped(level(ops, 0))


def pattern(name: str) -> str:
    return re.sub(r"\d+", "0", name)


def _state(op: Op) -> Hashable:
    return op.device, op.freed, op.overwritten is not None, op.is_wanted


def _likeness(thing: Thing, singled_out: Container[Thing]) -> Hashable:
    return thing if thing in singled_out else (pattern(thing.name), thing.type_name, getattr(thing, "shape", None))


def _op(op: Op, singled_out: Container[Thing]) -> Part:
    own = op.kind, _state(op), tuple(each for each in op.results if each in singled_out)
    weights = [_likeness(each, singled_out) for each in op.leaves if each in singled_out or not calls.is_penalty(op)]
    return Part("op", [op], same=(own, *op.leaves), alike=(own, *weights))


def _module(module: Module, ops: list[Op], children: list[Part], singled_out: Container[Thing]) -> Part:
    """Its plain ops do not count: the first block lacks those that only touch the data."""
    inner = [child for child in children if child.kind != "op"]
    leaves = [leaf for child in children if child.kind == "op" for leaf in child.leaves]
    own = frozenset(map(_state, ops)), tuple(each for op in ops for each in op.results if each in singled_out)
    same = module, own, *(child.same for child in inner)
    alike = own, *(_likeness(each, singled_out) for each in (module, *leaves)), *(child.alike for child in inner)
    return Part("module", ops, children, [module], same=same, alike=alike)


def _with_repeats(parts: list[Part]) -> list[Part]:
    for is_stack in (False, True):
        for _ in range(_MOST_NESTING):
            number = len(parts)
            if number < _LEAST_TIMES or len(parts := _folded(parts, is_stack)) == number:
                break
    return parts


def _as_blocks(parts: list[Part]) -> list[Hashable]:
    """Blocks of a stack do the same ops. One that is given only data lacks some, and counts as the next one."""
    keys: list[Hashable] = []
    next_alike: dict[Hashable, Hashable] = {}
    for part in reversed(parts):
        kinds = part.kind == "module" and tuple(op.kind for op in part.ops if not calls.is_view(op))
        is_fed = not kinds or any(each.place < part.ops[0].place for op in part.ops for each in op.inputs)
        next_alike[part.alike] = kinds if is_fed else next_alike.get(part.alike, kinds)
        keys.append((part.alike, next_alike[part.alike]))
    return keys[::-1]


def _folded(parts: list[Part], is_stack: bool) -> list[Part]:
    def is_worth(found: repeats.Repeat) -> bool:
        body = parts[found.start : found.start + found.period]
        has_weight = any(part.kind != "op" or part.leaves for part in body)
        return found.times >= _LEAST_TIMES and (has_weight or found.period * found.times >= _LEAST_PLAIN_OPS)

    folded, done = [], 0
    for found in repeats.find(_as_blocks(parts) if is_stack else [part.same for part in parts], is_worth):
        passes = [parts[start : start + found.period] for start in range(found.start, found.stop, found.period)]
        folded += [*parts[done : found.start], _repeat(passes, is_stack)]
        done = found.stop
    return [*folded, *parts[done:]]


def _repeat(passes: list[list[Part]], is_stack: bool) -> Part:
    ops = [op for parts in passes for part in parts for op in part.ops]
    length = ops[-1].place - ops[0].place
    # A pass that stands for many does so for the long loop, and not for a short one inside it.
    times = sum(first.times if length > 2 * first.period else 1 for first in (each[0].ops[0] for each in passes))
    body = _with_repeats([_merged(list(column)) for column in zip(*passes, strict=True)])
    same = times, *(part.same for parts in (passes if is_stack else passes[:1]) for part in parts)
    alike = times, *(part.alike for part in passes[0])
    return Part("stack" if is_stack else "steps", ops, body, times=times, same=same, alike=alike)


def _merged(parts: list[Part]) -> Part:
    """One part that stands for the same place in each pass."""
    first = parts[0]
    ops = [op for part in parts for op in part.ops]
    modules = list(dict.fromkeys(module for part in parts for module in part.modules))
    children: list[Part] = []
    for column in zip(*(_sections(part.children) for part in parts), strict=True) if first.children else ():
        if all([each.alike for each in section] == [each.alike for each in column[0]] for section in column):
            children += [_merged(list(same_place)) for same_place in zip(*column, strict=True)]
        else:
            children.append(_unequal_runs(column))
    same = tuple(dict.fromkeys(part.same for part in parts))
    return Part(first.kind, ops, children, modules, first.times, same, first.alike)


def _sections(children: list[Part]) -> list[list[Part]]:
    """Plain ops, a part that is none, plain ops, and so on. Parts that are alike have equally many sections."""
    sections: list[list[Part]] = [[]]
    for child in children:
        if child.kind in ("op", "run"):
            sections[-1].append(child)
        else:
            sections += [[child], []]
    return sections


def _unequal_runs(sections: Sequence[list[Part]]) -> Part:
    ops = [op for section in sections for part in section for op in part.ops]
    return Part("run", ops, alike=tuple(part.alike for part in max(sections, key=len)))


def _grouped(parts: list[Part]) -> list[Part]:
    runs: list[list[Part]] = []
    members: set[Op] = set()
    for part in parts:
        part.children = _grouped(part.children)
        if runs and _continues(runs[-1][-1], part, members):
            runs[-1].append(part)
        else:
            runs.append([part])
            members = set()
        members.update(part.ops)
    return _shortened([_alone(run[0]) if len(run) == 1 else _joined("run", _shortened(run)) for run in runs])


def _alone(part: Part) -> Part:
    """A stack of single blocks opens as one of them does, and a module round one other part is that part."""
    if part.kind == "stack" and [child.kind for child in part.children] == ["module"]:
        part.modules, part.children = part.children[0].modules, part.children[0].children
    is_wrapper = part.kind == "module" and [child.kind for child in part.children] in (["stack"], ["module"])
    return part.children[0] if is_wrapper and part.modules[0].parent else part


def _continues(last: Part, part: Part, members: set[Op]) -> bool:
    """A run ends at a named tensor, a copy, a change of state, and before new weights."""
    if last.kind != "op" or part.kind != "op" or last.results:
        return False
    before, op = last.ops[-1], part.ops[-1]
    is_apart = calls.is_copy(before) or calls.is_copy(op) or (bool(part.leaves) and not last.leaves)
    is_alike = (before.device, before.is_wanted, before.overwritten) == (op.device, op.is_wanted, op.overwritten)
    is_connected = not members.isdisjoint(op.inputs) or calls.is_view(before) or calls.is_view(op)
    return is_alike and is_connected and not is_apart


def _joined(kind: Literal["run", "stretch"], parts: list[Part]) -> Part:
    return Part(kind, [op for part in parts for op in part.ops], parts, times=len(parts))


def _shortened(parts: list[Part]) -> list[Part]:
    """What has no pattern still has to fit."""
    if len(parts) <= MOST_CHILDREN:
        return parts
    return [*parts[:_ENDS], _stretch(parts[_ENDS:-_ENDS]), *parts[-_ENDS:]]


def _stretch(parts: list[Part]) -> Part:
    length = -(-len(parts) // _ENDS)
    pieces = [parts[start : start + length] for start in range(0, len(parts), length)]
    stretch = _joined("stretch", [piece[0] if len(piece) == 1 else _stretch(piece) for piece in pieces])
    stretch.times = len(parts)
    return stretch
