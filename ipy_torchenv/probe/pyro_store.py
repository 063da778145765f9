"""Pyro's global store of parameters, if the user has imported Pyro."""

from __future__ import annotations

import sys

from ipy_torchenv.core.facts import index_step
from ipy_torchenv.probe.classes import by_name


def store() -> object:
    module = sys.modules.get("pyro.poutine.runtime")
    return vars(module).get("_PYRO_PARAM_STORE") if module else None


def parameters() -> dict[str, object]:
    """By the call that reads each."""
    return {call(key): value for key, value in by_key().items()}


def by_key() -> dict[str, object]:
    return by_name(getattr(store(), "_params", None))


def call(key: str) -> str:
    return f"pyro.param({index_step(key)[1:-1]})"
