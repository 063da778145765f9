"""Turns live objects into facts, in one pass."""

from __future__ import annotations

import gc
import json
import multiprocessing
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Facts, Tensor, Thing
from ipy_torchenv.core.trace import Drawing
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.probe import error as errors
from ipy_torchenv.probe import values
from ipy_torchenv.probe.graph import GraphWalker
from ipy_torchenv.probe.naming import name_all, name_variables
from ipy_torchenv.probe.objects import AFTER_EACH_CELL, ON_REQUEST, Scanner, pyro_parameters
from ipy_torchenv.probe.trace import trace


def survey(
    variables: Mapping[str, object],
    asked: Mapping[str, object],
    *,
    incidental: Container[str] = (),
    error: BaseException | None = None,
    outputs: Mapping[str, object] | None = None,
    graphs: bool = False,
    quick: bool = False,
    drawing: Drawing | None = None,
) -> Facts:
    """`incidental` variables, such as those of loops, name an object only if nothing else does."""
    scanner = Scanner(AFTER_EACH_CELL if quick else ON_REQUEST)
    with torch_private.no_torch_function(), without_collections():
        facts = Facts({}, scanner.scan(asked), [], scanner.leaves)
        facts.variables = scanner.scan(variables)
        name_variables(facts.variables, incidental)
        name_all(facts.asked)
        stored = scanner.scan(pyro_parameters())
        name_all(stored)
        facts.stored_by_pyro = {
            json.loads(call[len("pyro.param(") : -1]): each for call, each in stored.items() if isinstance(each, Tensor)
        }
        if error is not None:
            facts.error = errors.describe(error, scanner)
            for frame in [*facts.error.user_frames, *facts.error.frames]:
                name_all(frame.variables | frame.operands, local=True)
        if graphs:
            _add_graphs(scanner, facts, drawing)
            values.add_to(scanner)
            facts.outputs = _cached(outputs or {})
            facts.kept_errors = _cached(errors.kept_errors(variables))
            facts.plain_default_device = torch_private.plain_default_device()
            facts.start_method = multiprocessing.get_start_method(allow_none=True) or ""
    facts.things = [thing for _, thing in scanner.found.values()]
    facts.skipped = limits_met(scanner, with_gradients=graphs)
    return facts


def _cached(outputs: Mapping[str, object]) -> dict[str, Thing]:
    scanner = Scanner(AFTER_EACH_CELL)
    roots = scanner.scan(outputs)
    for value, fact in scanner.found.values():
        if isinstance(fact, Tensor) and fact.device != "meta":
            fact.memory = torch_private.storage_of(value)
    return roots


def _add_graphs(scanner: Scanner, facts: Facts, drawing: Drawing | None) -> None:
    walker = GraphWalker(scanner)
    first = [each for each in facts.asked.values() if isinstance(each, Tensor)]
    if drawing:
        drawn = (facts.asked[name] for name in drawing.roots if name in facts.asked)
        first = list(dict.fromkeys(each for thing in drawn for each in thing.contents(Tensor)))
    for root in first:
        root.graph = walker.graph_of(scanner.found[root.identity][0], measure=not drawing, note_saved=True)
    if drawing:
        wrt, focus = ([facts.asked[name] for name in names if name in facts.asked] for names in drawing[1:])
        facts.trace = trace(walker, scanner, first, wrt or None, focus)
    for value, fact in list(scanner.found.values()):
        if isinstance(fact, Tensor) and not fact.is_leaf and fact.graph is None:
            fact.graph = walker.graph_of(value)


@contextmanager
def without_collections() -> Iterator[None]:
    """A big graph or model makes enough objects to set off several passes over all of torch's, which find nothing."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


def limits_met(scanner: Scanner, *, with_gradients: bool = True) -> list[str]:
    places: dict[str, dict[str, None]] = {}
    for thing, limit in scanner.cut_short.items():
        *_, variable = thing.lineage()
        places.setdefault(limit, {})[thing.name if len(thing.name) < 60 else variable.name] = None
    busy = [scanner.training.limit] if scanner.training and with_gradients else []
    return [*(f"{limit}, in {quoted(list(names))}" for limit, names in places.items()), *busy]
