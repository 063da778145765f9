"""What a rule is given, and what it gives back."""

from __future__ import annotations

import ast
import builtins
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar, cast

from ipy_torchenv.core.facts import Code, Facts, Optimizer, Raised, Tensor, Thing, bits_of, union
from ipy_torchenv.core.findings import Location, Severity
from ipy_torchenv.core.flow import Binding, Flow, Kind, Value
from ipy_torchenv.core.recording import Recording
from ipy_torchenv.core.units import Unit
from ipy_torchenv.core.walking import breadth_first
from ipy_torchenv.rules.common.whole_layers import whole_layers

Found = TypeVar("Found")


class Diagnosis(NamedTuple):
    severity: Severity
    subjects: Sequence[str]
    message: str
    fix: str
    location: Location | None = None
    detail: str = ""
    about: Iterable[Thing | None] = ()  # a check of any of these shows it
    causes: Iterable[object] = ()  # no later rule reports these again; the error is one, if this explains it


class Backward(NamedTuple):
    call: Value
    loss: Value

    @property
    def retains_graph(self) -> bool:
        return bool(self.call.keyword("retain_graph") or self.call.keyword("create_graph"))


class Step(NamedTuple):
    call: Value
    optimizer: Value


class Training(NamedTuple):
    optimizer: Optimizer | None  # None if it no longer exists
    made: Value
    bits: int
    backwards: list[Backward]  # those that fed the last cell in which it stepped

    @property
    def name(self) -> str:
        name = self.optimizer.name if self.optimizer else self.made.name
        return f"`{name}`" if name else "the optimizer"


@dataclass(eq=False)
class Evidence:
    facts: Facts
    flow: Flow
    recording: Recording = field(default_factory=Recording)
    seen_to_step: dict[int, int] = field(default_factory=dict)  # by an optimizer's id, the last run in which it did
    _searched: dict[object, object] = field(default_factory=dict)

    def once(self, search: Callable[[Evidence], Found]) -> Found:
        """For what several rules ask."""
        if search not in self._searched:
            self._searched[search] = search(self)
        return cast(Found, self._searched[search])

    def raised(self, pattern: str) -> Raised | None:
        """The last error, if its message matches."""
        error = self.facts.error
        return error if error and re.search(pattern, error.message) else None

    @cached_property
    def error_location(self) -> Location | None:
        """The last line of the user's own through which the error passed."""
        frames = self.facts.error.user_frames if self.facts.error else []
        return self.flow.locate(frames[-1].code) if frames else None

    @cached_property
    def failed_values(self) -> list[Value]:
        return self.flow.failure.values if self.flow.failure else []

    @cached_property
    def backwards(self) -> list[Backward]:
        """Each call of `backward` or `torch.autograd.grad`."""
        calls = [call for call in self.flow.ops("backward", "grad") if call.op == "backward" or "autograd" in call.path]
        return [Backward(call, _loss_of(call)) for call in calls if call.inputs]

    @cached_property
    def current_backwards(self) -> list[Backward]:
        """Those that no later cell has made obsolete by training the same parameters or rebuilding the model."""
        live = ~(-1 << len(self.facts.leaves))
        found: list[Backward] = []
        trained_later = 0
        for _, together in groupby(reversed(self.backwards), lambda each: each.call.context.run):
            backwards = list(together)
            reach = union(value.reach | value.dropped for each in backwards for value in each.loss.ancestry()) & live
            is_last = backwards[0] is self.backwards[-1]
            if not reach & trained_later and (reach or is_last):
                found += [each for each in backwards if not self._was_rebuilt(each.loss)]
            trained_later |= reach
        return found

    def is_current(self, value: Value) -> bool:
        """False once a later cell has assigned again to all that its cell did, as running a mended cell does."""
        return not {value.context.run, self._run_of.get(value.site.unit, -1)} & self._superseded_runs

    def locate(self, code: Code | None) -> Location | None:
        return code and self.flow.locate(code)

    def names_at(self, code: Code | None) -> list[str]:
        """The variables on a recorded line: those that it assigns, then those that it reads."""
        unit = code and self.flow.unit_of(code)
        statements = [node for node in ast.walk(unit.tree) if isinstance(node, ast.stmt)] if unit else []
        on_line = [
            node
            for node in statements
            if code and node.lineno <= code.line <= (node.end_lineno or 0) and not hasattr(node, "body")
        ]
        found = [node for each in on_line[:1] for node in ast.walk(each) if isinstance(node, ast.Name)]
        found.sort(key=lambda node: not isinstance(node.ctx, ast.Store))
        not_data = {name for name, value in self.flow.variables.items() if value.kind is Kind.PATH} | {"self"}
        return [
            name for name in dict.fromkeys(node.id for node in found) if name not in not_data | vars(builtins).keys()
        ]

    def recorded_bits(self, identities: Iterable[int]) -> int:
        wanted = set(identities)
        return bits_of(leaf for leaf in self.facts.leaves if leaf.identity in wanted)

    def _was_rebuilt(self, loss: Value) -> bool:
        """Whether a model behind it was a global variable that has since been given to another."""
        used = {value for value in loss.ancestry() if value.is_module and not value.thing}
        held = [each for each in self.flow.bindings if each.value.is_module and not each.context.function]
        return any(
            not used.isdisjoint(
                breadth_first(binding.value, lambda each: [*(each.items or []), *each.members.values()])
            )
            for binding in held
            if (now := self.flow.variables.get(binding.name)) and now.context.run > loss.context.run
        )

    @cached_property
    def _run_of(self) -> dict[Unit, int]:
        return {
            binding.site.unit: binding.context.run for binding in self.flow.bindings if not binding.context.function
        }

    @cached_property
    def _superseded_runs(self) -> set[int]:
        assigned: dict[int, set[str]] = {}
        for binding in self.flow.bindings:
            if not binding.context.function and not binding.holder:
                assigned.setdefault(binding.context.run, set()).add(binding.name)
        runs_of: dict[str, set[int]] = {}  # among the later ones
        found = set()
        for run, own in reversed(assigned.items()):
            later = [runs_of.setdefault(name, set()) for name in own]
            if any(all(each in runs for runs in later) for each in min(later, key=len)):
                found.add(run)
            for runs in later:
                runs.add(run)
        return found

    @cached_property
    def failed_backward(self) -> Backward | None:
        return next((each for each in reversed(self.backwards) if each.call in self.failed_values), None)

    @cached_property
    def steps(self) -> list[Step]:
        """Each step of what is, or may have been, an optimizer. `scaler.step(opt)` counts."""
        return [Step(call, found) for call in self.flow.ops("step") if (found := _optimizer_of(call))]

    @cached_property
    def differentiated_for(self) -> set[Value]:
        """The values whose gradient the user fetches by hand, through `.grad` or `torch.autograd.grad`."""
        read = {value.inputs[0] for value in self.flow.values if value.kind is Kind.PART and value.op == ".grad"}
        return read | {
            each for backward in self.backwards if backward.call.op == "grad" for each in backward.call.inputs
        }

    @cached_property
    def fed_by_hand(self) -> int:
        """The leaves whose `.grad` the user fills in, as for a shared model or master weights."""
        written = [value.writes for value in self.flow.values if value.writes and value.op != "zero_"]
        grads = [part for target in written for part in (target, *target.inputs[:1]) if part.op == ".grad"]
        return union(value.inputs[0].reach for value in [*self.flow.ops("set_grad"), *grads])

    @cached_property
    def trainings(self) -> list[Training]:
        """The last training by each optimizer, also by one that was local to a function and is gone."""
        steps: dict[object, list[Step]] = {}
        for step in self.steps:
            if step.optimizer.thing or step.optimizer.path.startswith("torch.optim."):
                steps.setdefault(step.optimizer.thing or step.optimizer, []).append(step)
        return [self._training(own) for own in steps.values()]

    def _training(self, steps: list[Step]) -> Training:
        last, made = steps[-1].call, steps[-1].optimizer
        earlier = max((step.call.order for step in steps if step.call.context.run < last.context.run), default=0)
        since = [each for each in self.backwards if each.call.order > max(earlier, made.order * (not made.thing))]
        in_cell = [each for each in since if each.call.context.run == last.context.run and each.call.order < last.order]
        backwards = in_cell or [each for each in since if each.call.order < last.order][-1:]
        if isinstance(made.thing, Optimizer):
            return Training(made.thing, self.value_of(made.thing) or made, made.thing.bits, backwards)
        return Training(None, made, made.reach, backwards)

    def value_of(self, thing: Thing) -> Value | None:
        values = self._values_by_thing.get(thing, [])
        return next((value for value in values if value.bindings), values[0] if values else None)

    def assignment(self, holder: Thing, step: str) -> Binding | None:
        """Where an attribute of a live object was last set."""
        return self._assignments.get((holder, step))

    def owners(self, bits: int) -> list[Thing]:
        """The fewest named things that cover these leaves: whole layers rather than each of their tensors."""
        found = whole_layers(self.facts.leaves_in(bits), lambda each: not each.bit or bool(each.bit & bits))
        return [thing for thing in found if thing.name]

    def has_stepped(self, optimizer: Optimizer) -> bool:
        by_source = any(step.optimizer.thing is optimizer for step in self.steps)
        return by_source or optimizer.identity in self.seen_to_step or any(optimizer.state.values())

    def optimizers_of(self, bits: int) -> list[Optimizer]:
        return [optimizer for optimizer in self.facts.of(Optimizer) if optimizer.bits & bits]

    def asked_tensors(self) -> list[tuple[str, Tensor]]:
        return [(name, thing) for name, thing in self.facts.asked.items() if isinstance(thing, Tensor)]

    @cached_property
    def _values_by_thing(self) -> dict[Thing, list[Value]]:
        found: dict[Thing, list[Value]] = {}
        for value in self.flow.values:
            if value.thing:
                found.setdefault(value.thing, []).append(value)
        return found

    @cached_property
    def _assignments(self) -> dict[tuple[Thing, str], Binding]:
        return {
            (thing, binding.step): binding
            for binding in self.flow.bindings
            if binding.holder and binding.holder.thing
            for thing in (binding.holder.thing, *binding.holder.peers)
        }


def names(things: Iterable[Thing]) -> list[str]:
    return [thing.name for thing in things]


def _loss_of(call: Value) -> Value:
    first = call.inputs[0]
    handed_over = not call.path and call.arguments and type(first.thing) is Thing  # `accelerator.backward(loss)`
    scaled = first.op == "scale" and first.arguments  # `scaler.scale(loss).backward()`
    return call.arguments[0] if handed_over else first.arguments[0] if scaled else first


def _optimizer_of(call: Value) -> Value | None:
    for value in call.inputs:
        if isinstance(value.thing, Optimizer):
            return value
    receiver = call.inputs[0] if call.inputs else None
    return receiver if receiver and receiver.thing is None and "lr_scheduler" not in receiver.path else None
