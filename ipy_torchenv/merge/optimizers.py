"""The optimizers of the run log, as live objects and as values."""

from __future__ import annotations

from ipy_torchenv.core import syntax
from ipy_torchenv.core.facts import Facts, Optimizer
from ipy_torchenv.core.flow import Flow, Value
from ipy_torchenv.core.logged import LoggedStep, Run
from ipy_torchenv.core.units import Site
from ipy_torchenv.merge.placing import CellPlaces, LoggedLeaves, give_name


class LoggedOptimizers:
    def __init__(self, facts: Facts, flow: Flow, leaves: LoggedLeaves) -> None:
        self._leaves = leaves
        self._live = {optimizer.identity: optimizer for optimizer in facts.of(Optimizer)}
        made = (value for value in reversed(flow.values) if isinstance(value.thing, Optimizer) and value.bindings)
        self._in_source = {value.thing: value for value in made}
        self._values: dict[Run | None, Value] = {}

    def live(self, run: Run | None) -> Optimizer | None:
        return self._live.get(run.identity) if run else None

    def value(self, step: LoggedStep, places: CellPlaces) -> Value:
        """The replay's, or else one at the line that the log saw it made."""
        optimizer, run = self.live(step.run), step.run
        if optimizer in self._in_source:
            return self._in_source[optimizer]
        if run not in self._values:
            name = run.type_name if run else ""
            site = places.site(run.made_at if run else None, name) or Site.unknown(name)
            value = places.make(step.stack, site, name, thing=optimizer, reach=self._leaves.bits(step.leaves))
            value.path, value.order = f"torch.optim.{name}", int(value.order)  # before all that it takes part in
            give_name(value, syntax.assigned_name(site) if site.is_known else "")
            self._values[run] = value
        return self._values[run]
