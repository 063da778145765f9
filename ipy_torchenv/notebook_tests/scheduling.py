"""Keeps the cells of a notebook on one worker of xdist, since they share a kernel."""

from __future__ import annotations

from typing import Any

import pytest
from xdist.scheduler import LoadGroupScheduling


class _ByNotebook(LoadGroupScheduling):  # type: ignore[misc]
    def _split_scope(self, nodeid: str) -> str:
        file = nodeid.partition("::")[0]
        return file if file.endswith(".ipynb") else str(super()._split_scope(nodeid))


def scheduler(config: pytest.Config, log: Any) -> Any:
    """None for the modes that keep a file together by themselves."""
    return _ByNotebook(config, log) if config.getvalue("dist") in ("load", "loadgroup", "worksteal") else None
