"""The lines that switch `requires_grad`."""

from __future__ import annotations

from typing import NamedTuple

from ipy_torchenv.core.facts import Module, Tensor, Thing
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common.evidence import Evidence


class Switch(NamedTuple):
    call: Value
    on: bool | None  # None if the source does not show which

    @property
    def target(self) -> Thing | None:
        """The live tensor or module that it is applied to, or whose parameters a loop goes through."""
        things = (value.thing for value in self.call.inputs[0].ancestry(lambda value: value.thing is None))
        return next((thing for thing in things if isinstance(thing, Module | Tensor)), None)

    def concerns(self, tensor: Tensor) -> bool:
        return self.target is not None and tensor in self.target.within()


def switches(evidence: Evidence) -> list[Switch]:
    return evidence.once(_switches)


def _switches(evidence: Evidence) -> list[Switch]:
    found = []
    for call in evidence.flow.ops("set_requires_grad", "requires_grad_"):
        flag = next(iter([*call.arguments, *call.keywords.values()]), None)
        found.append(Switch(call, True if flag is None else bool(flag.payload) if flag.kind is Kind.CONSTANT else None))
    return found


def is_on_module(switch: Switch) -> bool:
    if switch.call.op != "set_requires_grad":
        return False
    behind = switch.call.inputs[0].ancestry(lambda value: value.thing is None)
    return isinstance(switch.target, Module) and not any(
        "parameters" in value.op or value.op in (".weight", ".bias") for value in behind
    )


def is_toggled(evidence: Evidence, tensor: Tensor) -> bool:
    """Whether the loop that last froze it also unfreezes it, as a GAN's does with its critic."""
    own = [each for each in switches(evidence) if each.concerns(tensor) and not is_on_module(each)]
    loop = [node for node, _ in own[-1].call.context.loops[:1]] if own else []
    in_loop = (each for each in own if [node for node, _ in each.call.context.loops[:1]] == loop)
    return bool(loop) and {each.on for each in in_loop} >= {True, False}


def frozen_at(evidence: Evidence, tensors: list[Tensor]) -> Location | None:
    freezes = [each for each in switches(evidence) if each.on is not True and not is_on_module(each)]
    last = next((each for each in reversed(freezes) if any(map(each.concerns, tensors[-1:]))), None)
    return last.call.site.location if last else None
