"""The rule `zero-grad`."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from ipy_torchenv.core.facts import Module, Optimizer, union
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common import updates
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.updates import Update

SUMMARY = "gradients are never cleared, or are cleared before they have been used"
EXPLANATION = """
`backward()` adds to `.grad`. Without `zero_grad()` between steps, each step also follows all earlier gradients. Called
between `backward()` and `step()`, it leaves nothing to follow. Called for every batch of an accumulation, it leaves
only the last.
"""
BAD = """
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.ones(3, 4):
    model(x).sum().backward()
    opt.step()
"""
GOOD = """
model = nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for x in torch.ones(3, 4):
    opt.zero_grad()
    model(x).sum().backward()
    opt.step()
"""


class _Event(NamedTuple):
    """Something that happened to the gradients of one optimizer."""

    kind: str  # as in `recording.Call`, "step?" for one that is mostly left out, or another optimizer's step
    location: Location | None


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    groups: dict[object, list[Update]] = {}
    every = updates.all_of(evidence)
    for update in every:
        is_step = update.call.op == "step"
        groups.setdefault((update.by.thing or update.by) if is_step else update.call.site, []).append(update)
    current = {each.call for each in evidence.current_backwards}
    done: set[object] = set()
    for steps in groups.values():
        last = steps[-1]
        if not any(call.context.run == last.call.context.run for call in current):
            continue
        name = last.by.label if last.call.op == "step" else _owner(evidence, last)
        if (
            found := _fault(_replayed(evidence, steps, every), name, last.call.op == "step")
        ) and found.location not in done:
            done.update([last.by.thing, found.location])
            yield _with_nearest_clear(evidence, found, last)._replace(
                about=[last.by.thing, *evidence.facts.leaves_in(last.bits)]
            )
    live = {each.identity: each for each in evidence.facts.of(Optimizer)}
    for identity in dict.fromkeys(call.optimizer for call in evidence.recording.calls if call.optimizer and not done):
        name = live[identity].name if identity in live else "the optimizer"
        if found := _fault(_recorded(evidence, identity), name, True):
            yield found._replace(about=[live.get(identity)])


def _owner(evidence: Evidence, update: Update) -> str:
    owners = evidence.owners(update.bits)
    return owners[0].name if len(owners) == 1 else update.by.label


def _replayed(evidence: Evidence, steps: list[Update], every: list[Update]) -> list[_Event]:
    last = steps[-1]
    own = {step.call for step in steps}
    others = {step.call: "other step" if step.bits & last.bits else "unrelated" for step in every}
    backwards = {each.call for each in evidence.backwards if each.call.op == "backward" and each.loss.reach & last.bits}
    values = [value for value in evidence.flow.values if value.context.run == last.call.context.run]
    events = []
    for value in values:
        if value in own:
            accumulates = _is_every_nth(value) and not any(each.context.conditional for each in backwards)
            events.append(_Event("step?" if accumulates else "step", value.site.location))
        elif value in backwards:
            events.append(_Event("backward", value.site.location))
        elif kind := others.get(value) or _clearing(value, last):
            events.append(_Event(kind, value.site.location))
    return events


def _is_every_nth(step: Value) -> bool:
    tests = (
        node.test
        for node in ast.walk(step.site.unit.tree)
        if isinstance(node, ast.If) and step.site.node in ast.walk(node)
    )
    return any(isinstance(each, ast.Mod) for test in tests for each in ast.walk(test))


def _clearing(value: Value, update: Update) -> str:
    if value.op in ("zero_grad", "clear_grad") and value.kind is Kind.OP and value.inputs:
        holder = value.inputs[0]
        bits = _bits_of(holder)
        if bits and not bits & update.bits and holder.thing:
            return ""
        is_whole = value.op == "zero_grad" and (holder is update.by or (holder.thing and not update.bits & ~bits))
        return "clear" if is_whole and not value.context.conditional else "write"
    if value.op == "set_grad" or (
        value.writes
        and any(
            each.op == ".grad" for each in value.writes.ancestry(lambda each: each.op in (".data", "detach_", "detach"))
        )
    ):
        return "write"
    is_handed_over = update.call.op == "step" and update.by in value.inputs[not value.path :]
    is_known = value.op in ("step", "unscale_", "print", "save") or "lr_scheduler" in value.path
    return "write" if is_handed_over and value.kind in (Kind.OP, Kind.APPLY) and not is_known else ""


def _recorded(evidence: Evidence, optimizer: int) -> list[_Event]:
    calls = evidence.recording.calls
    held = next(call.leaves for call in calls if call.optimizer == optimizer) or frozenset()
    events = []
    for call in calls:
        if call.optimizer not in (0, optimizer) and call.leaves:
            events.append(_Event("other step" if call.leaves & held else "unrelated", None))
        elif call.leaves is None or call.leaves & held:
            is_partial = call.kind == "clear" and not held & evidence.recording.fed <= (call.leaves or frozenset())
            events.append(_Event("write" if is_partial else call.kind, evidence.locate(call.code)))
    return events


def _fault(events: Sequence[_Event], name: str, is_optimizer: bool) -> Diagnosis | None:
    clear = f"{name}.zero_grad()" if is_optimizer else "`.grad = None`"
    steps = [position for position, event in enumerate(events) if event.kind.startswith("step")]
    for start, end in pairwise([-1, *steps]):
        own = [event for event in events[start + 1 : end] if event.kind != "unrelated"]
        if [event.kind for event in own[-2:]] == ["backward", "clear"]:
            return Diagnosis(
                "warning",
                [name],
                f"the gradients are cleared between `backward()` and the step of `{name}`, so nothing learns",
                "move this line before `backward()`, or after the step",
                own[-1].location,
            )
    feeding = {events[position - 1] for position in steps if position}  # and not, say, the critic's in a GAN
    sure = [event for event in events if event.kind != "step?"]
    for first, between, again in zip(sure, sure[1:], sure[2:], strict=False):
        if first == again and (first.kind, between.kind) == ("backward", "clear") and first in feeding:
            return Diagnosis(
                "warning",
                [name],
                f"the gradients are cleared for every batch, so a step of `{name}` follows only the last one",
                "clear them once for each step, right after it",
                between.location,
            )
    stretches = [{event.kind for event in events[start + 1 : end]} - {"unrelated"} for start, end in pairwise(steps)]
    if {"backward"} in stretches:
        outside = [event.location for event in events if event.kind == "clear"]
        return Diagnosis(
            "warning",
            [name],
            f"the gradients of `{name}` are not cleared between steps, so they add up",
            f"call `{clear}` after each step" if is_optimizer else f"set {clear} after each update",
            outside[-1] if outside else events[steps[-1]].location,
        )
    return None


def _with_nearest_clear(evidence: Evidence, found: Diagnosis, update: Update) -> Diagnosis:
    """Points at a `zero_grad` that has lost its brackets, or that clears another optimizer twice."""
    if "not cleared" not in found.message:
        return found
    near = [value for value in evidence.flow.values if value.context.run == update.call.context.run]
    for value in near:
        if value.kind is Kind.PART and value.op == ".zero_grad" and value.discarded:
            return found._replace(location=value.site.location, fix=f"{value.site.text}()")
    clears = {each.site: each for each in near if each.op == "zero_grad" and each.order < update.call.order}
    cleared = [_bits_of(each.inputs[0]) for each in clears.values()]
    stepped = union(each.bits for each in updates.all_of(evidence) if each.call.context.run == update.call.context.run)
    wrong = [
        each
        for each, bits in zip(clears.values(), cleared, strict=True)
        if cleared.count(bits) > 1 or not bits & stepped
    ]
    return found._replace(location=wrong[-1].site.location) if wrong and wrong[-1].context.loops else found


def _bits_of(holder: Value) -> int:
    return holder.thing.bits if isinstance(holder.thing, Optimizer | Module) else holder.reach
