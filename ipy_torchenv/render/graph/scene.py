"""What a picture is made from."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ipy_torchenv.core.facts import Facts, Thing
from ipy_torchenv.core.findings import Finding
from ipy_torchenv.core.trace import Trace
from ipy_torchenv.render.graph.opening import View


@dataclass(eq=False, repr=False)
class Scene:
    title: Sequence[str]  # the expressions that are drawn
    facts: Facts
    trace: Trace
    view: View
    unreached: Sequence[Thing]
    frozen: Sequence[Thing]
    findings: Sequence[Finding]
    skipped: Sequence[str]

    @cached_property
    def blamed(self) -> dict[str, Thing]:
        """The subjects of the findings, by name."""
        subjects = {name for finding in self.findings for name in finding.subjects}
        return {thing.name: thing for thing in self.facts.things if thing.name in subjects}

    def concerns(self, finding: Finding, things: Iterable[Thing]) -> bool:
        blamed = {self.blamed[name] for name in finding.subjects if name in self.blamed}
        return bool(blamed) and any(not blamed.isdisjoint(thing.lineage()) for thing in things)
