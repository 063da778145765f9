"""The state of a replay. A replay follows source code with symbolic values, and runs none of it."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from ipy_torchenv.core.facts import Code
from ipy_torchenv.core.flow import Binding, Context, Flow, GradOff, Kind, Stop, Value
from ipy_torchenv.core.units import Site, Unit

MOST_VALUES_PER_CELL = 20_000
MOST_VALUES_PER_OP = 256  # lists that it opens: `history = [history, loss]` nests them without end
MOST_ITEMS = 12  # of a list, that a loop is followed through
MOST_SAMPLED = 32  # of a list that has grown, that stand for all


@dataclass(eq=False)
class Scope:
    unit: Unit
    variables: dict[str, Value] = field(default_factory=dict)
    parent: Scope | None = None
    outer_names: set[str] = field(default_factory=set)  # declared `global` or `nonlocal`
    returned: list[Value] = field(default_factory=list)
    method_of: tuple[Value, Value] | None = None  # the class and the instance, for `super()`

    def chain(self) -> Iterator[Scope]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def owner_of(self, name: str) -> Scope:
        if name not in self.outer_names:
            return self
        _, *outer = self.chain()
        return next((scope for scope in outer if name in scope.variables), outer[-1] if outer else self)


@dataclass(eq=False)
class Function:
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    scope: Scope
    defaults: dict[str, Value]
    decorators: list[Value] = field(default_factory=list)
    owner: Value | None = None  # the class that defines it
    receiver: Value | None = None  # the instance that it is bound to


class Stopped(Exception):
    def __init__(self, stop: Stop) -> None:
        self.stop = stop


class Machine:
    def __init__(self, to_python: Callable[[str], str], run_block: Callable[[Machine, list[ast.stmt]], bool]) -> None:
        self.flow = Flow()
        self.to_python = to_python
        self.run_block = run_block  # given here, since statements and calls need each other
        self.scope = Scope(Unit("", ast.Module([], []), []), self.flow.variables)
        self.context = Context()
        self.imported: dict[str, dict[str, Value]] = {}
        self.open_calls: list[ast.AST] = []
        self.overwritten: list[tuple[dict[str, Value], str, Value | None]] = []  # for a branch to put back
        self.thorough = True  # follow calls, and go round loops twice
        self.budget = MOST_VALUES_PER_CELL
        self.stop_lines: Sequence[Code] = ()  # where the cell ended, from the outside in
        self.may_stop = False  # False in calls that returned
        self.passes_to_come = 0  # how many of the open loops will go round again
        self.passed_stop: Stop | None = None  # where an earlier pass went by the line at which the cell ended

    def site(self, node: Any) -> Site:
        return Site(self.scope.unit, node)

    def make(self, kind: Kind, node: Any, op: str = "", inputs: Iterable[Value] = (), **fields: Any) -> Value:
        value = Value(kind, self.site(node), self.context, len(self.flow.values), op, _with_items(inputs), **fields)
        self.flow.values.append(value)
        self.budget -= 1
        return value

    def constant(self, node: Any, payload: object) -> Value:
        return self.make(Kind.CONSTANT, node, payload=payload)

    def either(self, node: Any, options: Sequence[Value]) -> Value:
        distinct = list(dict.fromkeys(options))
        if len(distinct) == 1:
            return distinct[0]
        lengths = {None if option.items is None or not option.exact else len(option.items) for option in distinct}
        if len(lengths) == 1 and None not in lengths and not any(option.is_module for option in distinct):
            columns = zip(*(option.items or [] for option in distinct), strict=True)
            return self.make(Kind.CONTAINER, node, items=[self.either(node, column) for column in columns])
        return self.make(Kind.EITHER, node, inputs=distinct, is_module=all(option.is_module for option in distinct))

    def record(self, name: str, node: Any, value: Value, previous: Value | None, **fields: Any) -> None:
        binding = Binding(name, self.site(node), value, previous, self.context, len(self.flow.values), **fields)
        value.bindings.append(binding)
        self.flow.bindings.append(binding)

    def switch_grad(self, off: GradOff | None) -> None:
        self.context = self.context._replace(off=off)

    @property
    def can_go_deeper(self) -> bool:
        return self.thorough and self.budget > 0

    @contextmanager
    def within(self, **changes: Any) -> Iterator[None]:
        """Changes the context for a while. Only the given fields go back, so a grad switch inside outlasts it."""
        before = {name: getattr(self.context, name) for name in changes}
        self.context = self.context._replace(**changes)
        try:
            yield
        finally:
            self.context = self.context._replace(**before)

    @contextmanager
    def inside(self, scope: Scope) -> Iterator[None]:
        outer, self.scope = self.scope, scope
        try:
            yield
        finally:
            self.scope = outer

    @contextmanager
    def loop_pass(self, loop: ast.AST, number: int, *, is_last: bool) -> Iterator[None]:
        self.passes_to_come += not is_last
        try:
            with self.within(loops=(*self.context.loops, (loop, number))):
                yield
        finally:
            self.passes_to_come -= not is_last

    @contextmanager
    def stoppable(self, allowed: bool) -> Iterator[None]:
        before, self.may_stop = self.may_stop, self.may_stop and allowed
        try:
            yield
        finally:
            self.may_stop = before


def sampled(items: list[Value]) -> list[Value]:
    """The first and the latest, each once. A list that every cell adds to must not slow each later one."""
    distinct = list(dict.fromkeys(items))
    half = MOST_SAMPLED // 2
    return distinct if len(distinct) <= MOST_SAMPLED else [*distinct[:half], *distinct[-half:]]


def _with_items(inputs: Iterable[Value]) -> tuple[Value, ...]:
    """A list counts with what it holds at this moment."""
    found = dict.fromkeys(inputs)
    queue = list(found)
    for value in queue:
        if value.kind is Kind.CONTAINER and len(queue) < MOST_VALUES_PER_OP:
            fresh = [item.current for item in [*(value.items or []), *value.members.values()]]
            queue += [item for item in fresh if item not in found]
            found.update(dict.fromkeys(fresh))
    return tuple(found)
