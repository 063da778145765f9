"""The rule `redundant-detach`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.flow import Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.lost_gradients import lost_gradients

SUMMARY = "a `.detach()` has no effect"
EXPLANATION = """
Under `torch.no_grad()` no op records a graph, so detaching an operand changes nothing; nor does detaching twice. It
does no harm, and is only a hint. On a line of its own, `x.detach()` is more likely a slip: it returns a new tensor,
and leaves `x` as it was.

A `.detach()` on the way to NumPy or into a copy is a common habit, and is left alone.
"""
BAD = """
scale = torch.ones(1, requires_grad=True)
with torch.no_grad():
    target = 2 * scale.detach()
"""
GOOD = """
scale = torch.ones(1, requires_grad=True)
with torch.no_grad():
    target = 2 * scale
"""

_EXPORTS = vocabulary.TO_PYTHON | vocabulary.VIEWS | vocabulary.words("cpu clone copy_ to requires_grad_ set_data")


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    by_site: dict[Site, list[Value]] = {}
    for value in evidence.flow.ops("detach"):
        if value.inputs and not value.path:
            by_site.setdefault(value.site, []).append(value)
    users: dict[Value, list[Value]] = {}
    for value in evidence.flow.values if by_site else ():
        for source in value.inputs:
            users.setdefault(source, []).append(value)
    lines = set()
    harmful = {lost.cut.site for lost in lost_gradients(evidence)}
    for site, calls in by_site.items():
        reasons = [_why_idle(call, users.get(call, [])) for call in calls]
        if (
            all(reasons)
            and evidence.is_current(calls[-1])
            and site.location not in lines
            and calls[-1].inputs[0].site not in harmful
        ):
            lines.add(site.location)
            receiver = calls[-1].inputs[0]
            name = receiver.label
            yield Diagnosis(
                "hint",
                [name, receiver.name, calls[-1].name, *(each.name for each in receiver.inputs[:1])],
                f"`{site.text}` has no effect: {reasons[-1]}",
                f"{name} = {site.text}" if calls[-1].discarded else "leave out this `.detach()`",
                site.location,
                about=[receiver.thing, calls[-1].thing],
            )


def _why_idle(call: Value, users: list[Value]) -> str:
    receiver, off = call.inputs[0], call.context.off
    if call.discarded and (call.context.loops or call.context.function):  # at the end of a cell, it is shown
        return "it returns a new tensor, which is not kept"
    if any(user.op in _EXPORTS or user.writes for user in users):
        return ""
    if receiver.op in ("detach", ".data") and not receiver.declared:
        return f"`{receiver.label}` is detached already"
    if off is None or off.how not in ("block", "decorator"):
        made_off = receiver.context.off and receiver.context.off.how == "block" and vocabulary.computes(receiver)
        return (
            f"`{receiver.label}` was computed with gradients off"
            if made_off and not receiver.declared and any(user.reach for user in users)
            else ""
        )
    only_computed_with = bool(users) and all(user.context.off and vocabulary.computes(user) for user in users)
    is_fresh = receiver.context.off and vocabulary.computes(receiver) and receiver.op not in vocabulary.VIEWS
    return (
        "gradients are off here"
        if (only_computed_with and not call.bindings) or (is_fresh and (users or call.bindings))
        else ""
    )
