"""Finds in the source what was seen to run, and gives a place in the replay to what the replay did not follow."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ipy_torchenv.core import layers, syntax
from ipy_torchenv.core.facts import Code, Facts, Tensor, bits_at
from ipy_torchenv.core.flow import Binding, Context, Flow, Kind, Value
from ipy_torchenv.core.logged import Leaves, Log
from ipy_torchenv.core.seen import Stack
from ipy_torchenv.core.units import Node, Site, Unit
from ipy_torchenv.merge.linking import UNSEEN_BITS
from ipy_torchenv.source.parsing import parse_file

_BITS_FOR_THE_DEAD = 4096
_NUDGE = 1e-6


class LoggedLeaves:
    """From the log's numbers to this check's bits. A leaf that is gone has one above all live ones."""

    def __init__(self, facts: Facts, log: Log) -> None:
        by_identity = {thing.identity: thing for thing in facts.things if isinstance(thing, Tensor)}
        self._tensors = {number: by_identity[key] for number, key in log.identities.items() if key in by_identity}
        self._first_dead = len(facts.leaves) + UNSEEN_BITS
        self._bits: dict[Leaves, int] = {}

    def tensor(self, number: int) -> Tensor | None:
        return self._tensors.get(number)

    def bits(self, leaves: Leaves) -> int:
        if leaves not in self._bits:
            self._bits[leaves] = bits_at([self._place(number) for number in leaves])
        return self._bits[leaves]

    def has_any_named(self, leaves: Leaves) -> bool:
        return any(tensor.name for tensor in filter(None, map(self._tensors.get, leaves)))

    def _place(self, number: int) -> int:
        tensor = self._tensors.get(number)
        return tensor.place if tensor and tensor.place >= 0 else self._first_dead + number % _BITS_FOR_THE_DEAD


class Files:
    """The units of the replay, and the user's files that it has not needed to read."""

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._others: dict[str, Unit | None] = {}

    def unit_of(self, code: Code) -> Unit | None:
        if unit := self._flow.unit_of(code):
            return unit
        if code.file not in self._others:
            is_module = code.file.endswith(".py") and "ipykernel_" not in code.file
            self._others[code.file] = parse_file(code.file) if is_module else None
        unit = self._others[code.file]
        return unit if unit and unit.holds(code) else None

    def definition_at(self, code: Code) -> Site | None:
        unit = self.unit_of(code)
        return syntax.definition_at(unit, code.line) if unit else None

    @cached_property
    def assign_gradients(self) -> bool:
        mentioning = (unit for unit in self._flow.units if ".grad" in unit.python)
        return any(syntax.assigns_gradient(Site(unit, node)) for unit in mentioning for node in unit.nodes)


class CellPlaces:
    """For one run of one cell."""

    def __init__(self, flow: Flow, files: Files, run: int) -> None:
        self.run, self.files = run, files
        self._start = bisect_left(flow.values, run, key=lambda value: value.context.run)
        self._end = bisect_right(flow.values, run, key=lambda value: value.context.run)
        self._values = flow.values[self._start : self._end]
        self._made = 0
        self.has_failed = flow.failed_run == run  # the last error came from it
        self._sites: dict[tuple[Code, str], Site | None] = {}

    def site(self, stack: Stack | None, name: str = "") -> Site | None:
        """Of the innermost line."""
        return self.site_of(stack.lines[0], name) if stack and stack.lines else None

    def site_of(self, code: Code, name: str = "") -> Site | None:
        if (code, name) not in self._sites:
            # A cell that was run again has the same text, and only this run's copy has this run's values.
            unit = next((unit for unit in self._units if unit.holds(code)), None) or self.files.unit_of(code)
            node = unit and (self._only_one_on_line(unit, code, name) or unit.node_at(code, name))
            self._sites[code, name] = Site(unit, node) if unit and node else None
        return self._sites[code, name]

    def followed(self, stack: Stack | None, name: str = "") -> list[Value]:
        """What the replay made of the innermost expression, when it came there from the same line of the cell."""
        site = self.site(stack, name)
        if site is None or stack is None:
            return []
        return [value for value in self.at(site) if self._comes_from(value, stack)]

    def at(self, site: Site) -> list[Value]:
        return self._by_node.get(site.node, [])

    def has_followed(self, code: Code) -> bool:
        site = self.site_of(code)
        return site is None or site.node in self._by_node

    @cached_property
    def reads_gradients(self) -> bool:
        """In a loop, as an update does."""
        return any(value.op == ".grad" and value.context.loops for value in self._values)

    def anchor(self, stack: Stack | None) -> Value | None:
        """The innermost call that the replay has, on the way to those lines."""
        for code in stack.lines if stack else ():
            site = self.site_of(code)
            calls = [call for call in self.at(site) if self._comes_from(call, stack)] if site and stack else []
            if calls:
                return calls[0]
        return None

    def make(
        self,
        stack: Stack | None,
        site: Site,
        op: str,
        inputs: Iterable[Value] = (),
        kind: Kind = Kind.OP,
        **fields: Any,
    ) -> Value:
        """A value that only the run has shown. It comes after its anchor, and after all that were made before it."""
        anchor = self.anchor(stack)
        self._made += 1
        order = (anchor.order if anchor else self._end - 1) + self._made * _NUDGE
        context = anchor.context if anchor else Context(self.run)
        function = stack.lines[0].function if stack and stack.lines else "<module>"
        context = context._replace(conditional=False, function="" if function == "<module>" else function)
        return Value(kind, site, context, order, op, tuple(inputs), **fields)

    def _only_one_on_line(self, unit: Unit, code: Code, name: str) -> Node | None:
        """Python 3.10 gives no columns. The op is then the line's only one of that name, or within its only model."""
        if code.column is not None:
            return None
        values = [value for node in unit.on_line(code.line) for value in self._by_node.get(node, [])]
        named = {value.site.node for value in values if name and layers.function_of(value) == name}
        models = {value.site.node for value in values if value.layer and value.layer.all_parameters}
        nodes = named or models
        return nodes.pop() if len(nodes) == 1 else None

    def _comes_from(self, value: Value, stack: Stack) -> bool:
        outermost = value.context.calls[0] if value.context.calls else value.site
        code = stack.lines[-1]
        if not outermost.unit.holds(code):  # a callback, or a script that is followed from within a function
            return True
        return outermost.node.lineno <= code.line <= (outermost.node.end_lineno or 0)

    @cached_property
    def _units(self) -> list[Unit]:
        return list(dict.fromkeys(value.site.unit for value in self._values))

    @cached_property
    def _by_node(self) -> dict[Node, list[Value]]:
        found: dict[Node, list[Value]] = {}
        for value in self._values:
            if value.kind in (Kind.OP, Kind.APPLY, Kind.PART, Kind.INSTANCE, Kind.UNKNOWN):
                found.setdefault(value.site.node, []).append(value)
        return found


def give_name(value: Value, name: str) -> None:
    if name:
        value.bindings.append(Binding(name, value.site, value, None, value.context, value.order))
