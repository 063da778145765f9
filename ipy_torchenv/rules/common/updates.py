"""Where the source changes the weights: an optimizer's step, or an update written by hand."""

from __future__ import annotations

from typing import NamedTuple

from ipy_torchenv.core.facts import Optimizer
from ipy_torchenv.core.flow import Value
from ipy_torchenv.rules.common.evidence import Evidence


class Update(NamedTuple):
    call: Value
    bits: int
    by: Value  # the optimizer, or the tensor that is changed by hand


def all_of(evidence: Evidence) -> list[Update]:
    steps = [
        Update(step.call, made.thing.bits if isinstance(made.thing, Optimizer) else made.reach, made)
        for step in evidence.steps
        if isinstance((made := step.optimizer).thing, Optimizer) or made.path.startswith("torch.optim.")
    ]
    by_hand = [
        Update(value, target.reach or target.dropped, target.inputs[0] if target.op == ".data" else target)
        for value in evidence.flow.values
        if (target := value.writes) and value.op in ("sub", "sub_", "add", "add_") and _follows_gradient(value)
    ]
    return sorted([*steps, *(each for each in by_hand if each.bits)], key=lambda each: each.call.order)


def _follows_gradient(write: Value) -> bool:
    change = write.inputs[-1].ancestry(lambda value: value.op in ("mul", "div", "neg", ".data"))
    return any(value.op == ".grad" for value in change)
