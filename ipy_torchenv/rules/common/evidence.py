"""What a rule is given, and what it gives back."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ipy_torchenv.core.facts import Facts, Module, Optimizer, Raised, Tensor, Thing, union
from ipy_torchenv.core.findings import Location, Severity
from ipy_torchenv.core.flow import Binding, Flow, Kind, Value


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
        found: dict[Thing, None] = {}
        for leaf in self.facts.leaves_in(bits):
            whole = [
                each
                for each in leaf.lineage()
                if isinstance(each, Module) and each.bits & leaf.bit and not each.bits & ~bits
            ]
            found[whole[-1] if whole else leaf] = None
        return [thing for thing in found if thing.name]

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
