"""The rules: facts in, findings out. Each has a file with its check, its explanation and two examples."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Protocol

from ipy_torchenv.rules import (
    backward_twice,
    device_mismatch,
    dtype_mismatch,
    grad_mode_off,
    graph_cut,
    inplace_modification,
    missing_super_init,
    non_leaf_grad,
    non_leaf_param,
    stale_optimizer,
    unregistered_submodule,
    unregistered_tensor,
)
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence


class Rule(Protocol):
    SUMMARY: str
    EXPLANATION: str
    BAD: str
    GOOD: str

    def diagnose(self, evidence: Evidence) -> Iterable[Diagnosis]: ...


# Causes come before their symptoms: of two rules that find the same thing, the earlier one reports it.
RULES: Mapping[str, Rule] = {
    "missing-super-init": missing_super_init,
    "unregistered-submodule": unregistered_submodule,
    "unregistered-tensor": unregistered_tensor,
    "non-leaf-param": non_leaf_param,
    "non-leaf-grad": non_leaf_grad,
    "device-mismatch": device_mismatch,
    "dtype-mismatch": dtype_mismatch,
    "inplace-modification": inplace_modification,
    "backward-twice": backward_twice,
    "grad-mode-off": grad_mode_off,
    "graph-cut": graph_cut,
    "stale-optimizer": stale_optimizer,
}
