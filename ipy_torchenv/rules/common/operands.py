"""The tensors and layers that met in the op that raised, and where each got its device or dtype."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Frame, Module, Raised, Tensor, Thing
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common.evidence import Evidence
from ipy_torchenv.rules.common.whole_layers import whole_layers

Trait = Callable[[Tensor], str]


def device_of(tensor: Tensor) -> str:
    return tensor.device


def dtype_of(tensor: Tensor) -> str:
    return tensor.dtype


class Operand(NamedTuple):
    text: str
    thing: Tensor | Module
    trait: str  # its device or its dtype

    @property
    def is_weight(self) -> bool:
        return isinstance(self.thing, Module) or self.thing.is_parameter


def trait_of(thing: Thing, trait: Trait) -> str | None:
    """For a module, what most of its parameters have."""
    tensors = (thing.all_parameters or thing.all_tensors) if isinstance(thing, Module) else [thing]
    counts = Counter(trait(tensor) for tensor in tensors if isinstance(tensor, Tensor))
    return counts.most_common(1)[0][0] if counts else None


def operands_in(frame: Frame, trait: Trait) -> list[Operand]:
    found = []
    converted = frame.moved if trait is device_of else frame.cast
    for text, thing in frame.operands.items():
        if text in converted:
            continue
        for each in [thing] if isinstance(thing, Module) else thing.contents(Tensor) if _is_data(thing) else []:
            if isinstance(each, Tensor | Module) and (value := trait_of(each, trait)):
                found.append(Operand(text if each is thing else each.name, each, value))
    return found


def disagreeing(error: Raised, trait: Trait) -> list[Operand]:
    """The operands of the innermost expression whose operands differ."""
    for frame in reversed(error.frames):
        operands = operands_in(frame, trait)
        if len({operand.trait for operand in operands}) > 1:
            return operands
    return []


def as_user_knows(operand: Operand, error: Raised, trait: Trait) -> Thing | None:
    """A parameter's whole layer or model. For a temporary inside a library, the variable that it was made from."""
    thing = operand.thing
    if operand.is_weight:
        return whole_layers([thing], lambda each: trait(each) == operand.trait)[0]
    variable = thing.variable
    frames = error.user_frames
    if not thing.local or any(variable in (*frame.variables.values(), *frame.operands.values()) for frame in frames):
        return thing
    nearby = (each for frame in reversed(frames) for each in operands_in(frame, trait))
    return next((each.thing for each in nearby if each.trait == operand.trait and not each.is_weight), None)


def conversion(culprit: Thing | None, call: str) -> str:
    """The line that converts it. A module changes in place; a tensor does not."""
    if culprit is None:
        return f"convert it with `{call}`"
    return f"{culprit.name}{call}" if isinstance(culprit, Module) else f"{culprit.name} = {culprit.name}{call}"


def involved(error: Raised) -> set[Thing]:
    """What the failing expressions name, and the layers whose `forward` was the last to run."""
    things = {thing for frame in error.frames for thing in frame.operands.values() if not isinstance(thing, Module)}
    layers = [frame.variables.get("self") for frame in error.frames if frame.code.function == "forward"]
    return things | set(filter(None, layers))


def discarded_conversion(evidence: Evidence, thing: Thing, ops: Iterable[str]) -> Value | None:
    """A call like `x.to(device)` on a line of its own, whose result is lost."""
    calls = [call for call in evidence.flow.ops(*ops) if call.discarded and call.inputs and not call.path]
    return next((call for call in reversed(calls) if isinstance(thing, Tensor) and call.inputs[0].thing is thing), None)


def origin(value: Value, conversions: frozenset[str], wrong: Callable[[Thing], bool]) -> Value | None:
    """The one factory or conversion from which `value` inherits the trait, if there is just one."""

    def decides(each: Value) -> bool:
        is_factory = each.path.startswith("torch.") and each.op in vocabulary.FACTORIES
        return each.kind is Kind.OP and (is_factory or each.op in conversions)

    def passes_on(each: Value) -> bool:
        innocent = isinstance(each.thing, Tensor) and not wrong(each.thing)
        return not (innocent or each.is_module or each.op in vocabulary.METADATA)

    found = [each for each in value.ancestry(lambda each: passes_on(each) and not decides(each)) if decides(each)]
    seen_wrong = [each for each in found if each.thing and wrong(each.thing)]
    sites = {each.site: each for each in seen_wrong or found if passes_on(each)}
    return next(iter(sites.values())) if len(sites) == 1 else None


def _is_data(thing: Thing) -> bool:
    return isinstance(thing, Tensor) or thing.is_container
