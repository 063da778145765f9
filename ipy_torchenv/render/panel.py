"""The panel as text, for the terminal and nbval. Memory is left out, since it differs from run to run."""

from __future__ import annotations

from ipy_torchenv.core.environment import EnvironmentData
from ipy_torchenv.core.findings import ReportData
from ipy_torchenv.core.placement import PlacementData
from ipy_torchenv.render import placement, report

SHOWN_KEYS = ("device", "grad", "dtype", "autocast")


def text(environment: EnvironmentData, models: PlacementData, last_check: ReportData | None) -> str:
    state = " · ".join(f"{key} {environment[key]}" for key in SHOWN_KEYS)
    return "\n\n".join([state, placement.text(models), *([report.text(last_check)] if last_check else [])])
