"""Turns a walked graph into a trace. Of a long loop it keeps a few passes, so that all later work is small."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterable
from typing import Any

from ipy_torchenv import torch_private
from ipy_torchenv.core import repeats
from ipy_torchenv.core.facts import Tensor, Thing
from ipy_torchenv.core.trace import Op, Trace
from ipy_torchenv.probe import tensors
from ipy_torchenv.probe.graph import GraphWalker
from ipy_torchenv.probe.objects import Scanner

_KEPT = 4  # passes at each end of a loop, beside the one that stands for the rest
_LEAST_THINNED = 500  # ops


def trace(
    walker: GraphWalker, scanner: Scanner, roots: list[Tensor], wrt: Iterable[Thing] | None, focus: list[Thing]
) -> Trace:
    """The walker has been over the graphs of `roots`, and no others."""
    nodes, inputs, leaves, everything = walker.nodes, walker.inputs, walker.leaves, range(len(walker.nodes))
    results = _results(walker, scanner)
    wanted = None if wrt is None else _depending_on(walker, results, {inner for each in wrt for inner in each.within()})
    devices = walker.devices(everything) if nodes else set()
    device_of = [_device(node) for node in nodes] if len(devices) > 1 else None
    order = _forward_order(walker)
    keys: list[Hashable] = [type(node) for node in nodes]
    for number, own in enumerate(inputs):
        if not leaves.keys().isdisjoint(own):
            keys[number] = keys[number], *filter(leaves.__contains__, own)
    focused = [number for number, own in results.items() if any(each in focus for each in own)] if focus else []
    for trait in (walker.freed, walker.overwritten, wanted, focused):
        for number in trait or ():
            keys[number] = keys[number], id(trait)
    if device_of:
        keys = list(zip(keys, device_of, strict=True))

    ops: list[Op] = []
    op_of: list[Any] = [None] * len(nodes)
    only_device = next(iter(devices), "")

    def keep(numbers: list[int]) -> list[Op]:
        for number in numbers:
            node = nodes[number]
            device = device_of[number] if device_of else only_device
            op = op_of[number] = Op(_kind(type(node)), device, torch_private.output_shape(node), len(ops))
            op.inputs = list(dict.fromkeys(op_of[each] for each in inputs[number] if each not in leaves))
            op.leaves = list(dict.fromkeys(leaves[each] for each in inputs[number] if each in leaves))
            op.freed, op.overwritten = number in walker.freed, walker.overwritten.get(number)
            op.is_wanted = wanted is None or number in wanted
            ops.append(op)
        return ops[len(ops) - len(numbers) :]

    done = 0
    for loop in repeats.find([keys[number] for number in order], _is_long):
        middle, end = loop.start + _KEPT * loop.period, loop.stop - _KEPT * loop.period
        keep(order[done:middle])
        first_in_loop = len(ops) - _KEPT * loop.period
        for offset, op in enumerate(keep(order[middle : middle + loop.period])):
            alike = order[middle + offset : end : loop.period]
            op.times, op.nodes, op.period = len(alike), len(alike), loop.period
            for number in alike:
                op_of[number] = op
            sources = {op_of[each] for number in alike for each in inputs[number]} - {None, *op.inputs}
            op.inputs += sorted((each for each in sources if each.place < first_in_loop), key=lambda each: each.place)
        done = end
    keep(order[done:])

    saved = walker.saved_bytes(everything)
    for number, nbytes in (saved or {}).items():
        op_of[number].saved_bytes += nbytes
    for number, found in results.items():
        op_of[number].results += [each for each in found if each.name]
        op_of[number].is_root |= any(each in roots for each in found)
    total = None if saved is None else sum(saved.values())
    return Trace(ops, roots, len(nodes), list(leaves.values()), total, list(dict.fromkeys(walker.hidden.values())))


def _is_long(loop: repeats.Repeat) -> bool:
    return loop.times > 2 * _KEPT + 2 and loop.period * loop.times >= _LEAST_THINNED


def _results(walker: GraphWalker, scanner: Scanner) -> dict[int, list[Tensor]]:
    found: dict[int, list[Tensor]] = {}
    for value, fact in scanner.found.values():
        if isinstance(fact, Tensor) and not fact.is_leaf and not fact.local:
            number = walker.numbers.get(tensors.read(value, "grad_fn"))
            if number is not None:
                found.setdefault(number, []).append(fact)
    return found


def _depending_on(walker: GraphWalker, results: dict[int, list[Tensor]], things: set[Thing]) -> set[int]:
    found = {number for number, leaf in walker.leaves.items() if leaf in things}
    found.update(number for number, own in results.items() if not things.isdisjoint(own))
    for number, inputs in enumerate(walker.inputs):
        if not found.isdisjoint(inputs):
            found.add(number)
    return found


def _forward_order(walker: GraphWalker) -> list[int]:
    """torch counts its ops for each thread, and rebuilds a view's node late, so none may come before its inputs."""
    moments = torch_private.moments(walker.nodes)
    for number in walker.leaves:
        moments[number] = -1
    for number, inputs in enumerate(walker.inputs):
        for each in inputs:
            if moments[each] > moments[number]:
                moments[number] = moments[each]
    return sorted(range(len(moments)), key=moments.__getitem__)[len(walker.leaves) :]


def _device(node: Any) -> str:
    return next(iter(torch_private.output_devices(node)), "")


def _kind(node_type: type) -> str:
    function = torch_private.custom_function_of(node_type)
    return _op_name(node_type.__name__) if function is None else str(function.__name__)


@functools.cache
def _op_name(node_name: str) -> str:
    """`MaxPool2DWithIndicesBackward0` gives `max_pool2d`."""
    stem = re.sub(r"Backwards?\d*$", "", node_name.rpartition("::")[2])
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", stem).lower()
    return re.sub(r"^(native|cudnn|mkldnn|miopen|unsafe|safe)_|_with_(indices|sizes)$|(?<=attention)_.*", "", words)
