"""Cuts that only a recording shows: in closures, hooks and code that a library calls."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Thing
from ipy_torchenv.core.findings import Severity
from ipy_torchenv.core.recording import Cut, Pass
from ipy_torchenv.core.wording import agree, quoted
from ipy_torchenv.rules.common.error_texts import NO_GRAPH
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names
from ipy_torchenv.rules.common.lost_gradients import lost_gradients

_BY_ACCIDENT = vocabulary.TO_PYTHON | {"tensor", "float", ".data"}


class SeenCut(NamedTuple):
    rule: str
    severity: Severity
    cut: Cut
    backward: Pass
    victims: list[Thing]
    causes: list[object]


def diagnoses(evidence: Evidence, rule: str, fix: str) -> Iterator[Diagnosis]:
    for seen in _seen_cuts(evidence):
        if seen.rule == rule:
            loss = evidence.names_at(seen.backward.code)[:1]
            victims = quoted(names(seen.victims)) or "the parameters"
            how = "runs with gradients off" if seen.cut.grad_was_off else "has no gradient"
            how = how if seen.cut.grad_was_off or rule == "non-differentiable-op" else "drops the graph"
            yield Diagnosis(
                seen.severity,
                [*evidence.names_at(seen.cut.code)[:2], *loss, *names(seen.victims)],
                f"`{seen.cut.op}` {how}, which cuts {quoted(loss) or 'the loss'} off from {victims}",
                fix,
                evidence.locate(seen.cut.code),
                f"While the cell was recorded, {agree(max(len(seen.victims), 1), 'that', 'they')} got no gradient.",
                seen.victims,
                seen.causes,
            )


def _seen_cuts(evidence: Evidence) -> Iterator[SeenCut]:
    recording, error = evidence.recording, evidence.raised(NO_GRAPH)
    if any(lost.causes for lost in lost_gradients(evidence)):
        return  # the source shows it, and can say more
    starved = recording.stepped - recording.fed
    for backward in reversed(recording.passes):
        has_failed = error is not None and not backward.has_graph and backward is recording.passes[-1]
        cuts = [cut for cut in backward.cuts if has_failed or (cut.leaves & starved and not _is_judged(evidence, cut))]
        cut = max(reversed(cuts), key=lambda cut: (cut.op in _BY_ACCIDENT, not cut.grad_was_off), default=None)
        if cut is None:
            continue
        lost = cut.leaves if has_failed else cut.leaves & starved
        bits = evidence.recorded_bits(lost)
        if has_failed or not recording.fed or cut.op in _BY_ACCIDENT:  # or else a part may be frozen on purpose
            causes: list[object] = [error] if has_failed else [*evidence.facts.leaves_in(bits)]
            severity: Severity = "error" if has_failed else "warning"
            yield SeenCut(_rule(cut, backward), severity, cut, backward, evidence.owners(bits), causes)
            return


def _is_judged(evidence: Evidence, cut: Cut) -> bool:
    """Whether the replay has seen it on the way to a loss, and found it to be meant."""
    behind = (value for each in evidence.current_backwards for value in each.loss.ancestry() if value.dropped)
    is_seen = any(cut.code and value.site.covers(cut.code) for value in behind)
    return is_seen and bool(evidence.recording.fed)


def _rule(cut: Cut, backward: Pass) -> str:
    if backward.has_graph and not backward.reached & cut.leaves and backward.is_leaf:
        return "loss-rewrapped"
    if cut.grad_was_off:
        return "grad-mode-off"
    return "graph-cut" if cut.op in _BY_ACCIDENT | vocabulary.DETACHES else "non-differentiable-op"
