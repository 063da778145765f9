"""The rule `non-leaf-grad`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.core.wording import agree, quoted
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names

SUMMARY = "`.grad` is read from an intermediate tensor, where it is always None"
EXPLANATION = """
Backward computes the gradient of every intermediate tensor, but keeps only those of leaves. Call `retain_grad()` on
the tensor before `backward()`, or ask for its gradient with `torch.autograd.grad`.
"""
BAD = """
w = torch.ones(4, requires_grad=True)
hidden = w * 2
hidden.sum().backward()
print(hidden.grad)
"""
GOOD = """
w = torch.ones(4, requires_grad=True)
hidden = w * 2
hidden.retain_grad()
hidden.sum().backward()
print(hidden.grad)
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    reads: dict[Site, list[Value]] = {}
    for read in evidence.flow.values:
        sure = not (read.context.testing or read.context.conditional) or read in evidence.failed_values
        if read.kind is Kind.PART and read.op == ".grad" and sure and _without_grad(read.inputs[0]):
            reads.setdefault(read.site, []).append(read)
    reported: set[Tensor] = set()
    for site, alike in reversed(reads.items()):
        tensors = list(dict.fromkeys(tensor for read in alike for tensor in _without_grad(read.inputs[0])))
        if reported.issuperset(tensors):
            continue
        reported.update(tensors)
        error = evidence.raised("'NoneType'") if alike[-1] in evidence.failed_values else None
        subjects = names(tensors)
        one = len(tensors) == 1
        yield Diagnosis(
            "error" if error else "warning",
            subjects,
            f"{quoted(subjects)} {agree(len(tensors), 'is not a leaf', 'are not leaves')}, so `{site.text}` is None",
            f"call `{subjects[0] if one else ''}.retain_grad()` {'' if one else 'on each '}before `backward()`",
            site.location,
            "Backward keeps the gradient of an intermediate tensor only if it was asked to beforehand.",
            about=tensors,
            causes=[*tensors, error],
        )


def _without_grad(value: Value) -> list[Tensor]:
    things = [value.thing, *value.peers]
    if value.kind is Kind.EACH and value.inputs[0].thing and value.inputs[0].thing.is_container:
        things += value.inputs[0].thing.members.values()
    return [thing for thing in things if isinstance(thing, Tensor) and not (thing.is_leaf or thing.retains_grad)]
