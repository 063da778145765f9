"""The rule `non-leaf-grad`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import syntax, vocabulary
from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.core.wording import agree, quoted
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names
from ipy_torchenv.rules.common.shared_graph import is_intermediate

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
    reads = [value for value in evidence.flow.values if value.kind is Kind.PART and value.op == ".grad"]
    failing = {source for value in evidence.failed_values for source in value.ancestry(_passes_on_none)}
    retained = {call.inputs[0] for call in evidence.flow.ops("retain_grad") if call.inputs}
    by_site: dict[Site, list[Value]] = {}
    for read in reads:
        value = read.inputs[0]
        # Without a live tensor to look at, an older cell may have been repaired since.
        unseen = not value.thing and read.context.run == reads[-1].context.run and value not in retained
        happened = read in failing or not (read.context.testing or read.context.conditional)
        fetched_since = any(use.op == "grad" and use.order > read.order for use in evidence.flow.users(value))
        if (
            happened
            and not fetched_since
            and (_without_grad(value) or (unseen and is_intermediate(value) and evidence.owners(value.reach)))
        ):
            by_site.setdefault(read.site, []).append(read)
    reported: set[str] = set()
    for site, alike in reversed(by_site.items()):
        value = alike[-1].inputs[0]
        tensors = list(dict.fromkeys(tensor for read in alike for tensor in _without_grad(read.inputs[0])))
        subjects = names(tensors) or [value.label]
        if not reported.issuperset(subjects):
            reported.update(subjects)
            error = evidence.raised(Failure.NONE_USED) if failing.intersection(alike) else None
            yield Diagnosis(
                "error" if error else "warning",
                subjects,
                f"{quoted(subjects)} {agree(len(subjects), 'is not a leaf', 'are not leaves')}, so `.grad` is None",
                _fix(value, subjects),
                site.location,
                "Backward keeps the gradient of an intermediate tensor only if it was asked to beforehand.",
                about=[*tensors, *evidence.facts.leaves_in(value.reach)],
                causes=[*tensors, error],
            )


def _passes_on_none(value: Value) -> bool:
    return value.op != ".grad"


def _fix(value: Value, subjects: list[str]) -> str:
    if (subscript := syntax.subscript(value.site)) and isinstance(value.inputs[0].thing, Tensor):
        whole, index = subscript
        return f"{whole}.grad[{index}]"
    where = f" ({value.site.location})" if vocabulary.computes(value) else ""
    if len(subjects) > 1:
        return f"call `.retain_grad()` on each where it is computed{where}, before `backward()`"
    return f"call `{subjects[0]}.retain_grad()` where it is computed{where}, before `backward()`"


def _without_grad(value: Value) -> list[Tensor]:
    things = [value.thing, *value.peers]
    if value.kind is Kind.EACH and value.inputs[0].thing and value.inputs[0].thing.is_container:
        things += value.inputs[0].thing.members.values()
    return [thing for thing in things if isinstance(thing, Tensor) and not (thing.is_leaf or thing.retains_grad)]
