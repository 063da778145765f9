"""The rule `device-mismatch`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import syntax, vocabulary
from ipy_torchenv.core.facts import Module, Optimizer, Raised, Thing
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.core.flow import Kind
from ipy_torchenv.core.units import Site
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common import operands
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names
from ipy_torchenv.rules.common.operands import Operand, device_of

SUMMARY = "tensors on different devices meet in one op"
EXPLANATION = """
An op needs all its tensors on one device. `model.to(device)` changes the model, but `x.to(device)` returns a new
tensor and leaves `x` where it was. A layer added after the move, a tensor made inside `forward`, and the state of an
optimizer that has already stepped all stay behind as well.

This rule explains the error just raised. `%torch_params` shows what is where at any time.
"""
BAD = """
model = nn.Linear(4, 1).to("cuda")
x = torch.ones(2, 4)
x.to("cuda")
out = model(x)
"""
GOOD = """
model = nn.Linear(4, 1).to("cuda")
x = torch.ones(2, 4)
x = x.to("cuda")
out = model(x)
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    error = evidence.facts.error
    stepping = [frame.variables.get("self") for frame in error.frames] if error else []
    for optimizer in evidence.facts.of(Optimizer):
        if optimizer.left_behind() and (optimizer in stepping or optimizer in evidence.facts.asked.values()):
            yield _state_left_behind(evidence, optimizer, error if optimizer in stepping else None)
    if (error := evidence.raised(Failure.DEVICE)) and not any(isinstance(each, Optimizer) for each in stepping):
        met = operands.disagreeing(error, device_of)
        found = _made_on_the_spot(evidence, error, met) or (met and _misplaced(evidence, error, met))
        if found:
            yield found


def _state_left_behind(evidence: Evidence, optimizer: Optimizer, error: Raised | None) -> Diagnosis:
    parameter, state = optimizer.left_behind()[0]
    moves = [
        call
        for call in evidence.flow.ops(*vocabulary.DEVICE_MOVES)
        if call.inputs and isinstance(model := call.inputs[0].thing, Module) and parameter in model.all_parameters
    ]
    return Diagnosis(
        "error",
        [optimizer.name],
        f"the state of `{optimizer.name}` is on {state.device}, but its parameters have moved to {parameter.device}",
        f"{optimizer.name}.load_state_dict({optimizer.name}.state_dict())  # after the move",
        moves[-1].site.location if moves else None,
        f"Moving {quoted(names(evidence.owners(optimizer.bits))) or 'a model'} does not move what an optimizer has "
        "gathered about it, so `step()` fails.",
        about=[optimizer, *optimizer.parameters],
        causes=[error],
    )


def _made_on_the_spot(evidence: Evidence, error: Raised, met: list[Operand]) -> Diagnosis | None:
    """`x + torch.zeros(4)`: the operand on the CPU has no name."""
    named = operands.operands_in(error.user_frames[-1], device_of) if error.user_frames else []
    devices = {operand.trait for operand in named}
    made = [
        value
        for value in evidence.failed_values
        if value.path.startswith("torch.") and value.op in vocabulary.FACTORIES and "device" not in value.keywords
        if not any(value in each.inputs for each in evidence.failed_values if each.op in vocabulary.DEVICE_MOVES)
    ]
    if len(made) != 1 or len(devices) != 1 or "cpu" in devices:
        return None
    data = next((operand.text for operand in named if not isinstance(operand.thing, Module)), None)
    device = f"{data}.device" if data else f'"{named[0].trait}"'
    return Diagnosis(
        "error",
        [made[0].site.text],
        f"`{made[0].site.text}` is made on cpu, but meets `{named[0].text}` on {named[0].trait}",
        f"add `.to({device})` to it" if made[0].op in ("from_numpy", "Tensor") else f"give it `device={device}`",
        made[0].site.location,
        about=[operand.thing for operand in [*named, *met]],
        causes=[error],
    )


def _misplaced(evidence: Evidence, error: Raised, met: list[Operand]) -> Diagnosis:
    # What is still on the CPU has been forgotten. Between two accelerators, data goes to the weights.
    target = max(met, key=lambda operand: (operand.trait != "cpu", operand.is_weight))
    strays = [operand for operand in met if operand.trait != target.trait]
    stray = max(strays, key=lambda operand: getattr(operand.thing, "shape", None) != ())  # a CPU scalar is allowed
    culprit = operands.as_user_knows(stray, error, device_of)
    other = operands.as_user_knows(target, error, device_of)
    name = culprit.name if culprit else other.name if other else stray.text
    discarded = culprit and operands.discarded_conversion(evidence, culprit, vocabulary.DEVICE_MOVES)
    if discarded:
        fix, location = f"{discarded.inputs[0].name or name} = {discarded.site.text}", discarded.site.location
        detail = f"`{discarded.site.text}` returns a new tensor, which is not kept."
    else:
        fix = operands.conversion(culprit, f'.to("{target.trait}")')
        made = _made(evidence, culprit, stray.trait) if culprit else None
        is_data = culprit is None or (culprit.parent is not None and not stray.is_weight)  # moved where it is used
        location = made.location if made else evidence.error_location if is_data else None
        used = [text for frame in error.user_frames[-1:] for text, each in frame.operands.items() if each is culprit]
        if made and syntax.is_call(made):
            fix = f'write `{made.text}.to("{target.trait}")`'
        elif is_data and used and not made:
            fix = f'write `{used[0]}.to("{target.trait}")`'
        if culprit and error.is_any(Failure.PARAMETER_NOT_MOVED):  # under the device mode
            fix = f"%torch_move {target.trait} {culprit.variable.name}"
        detail = f"They meet at {evidence.error_location}." if evidence.error_location not in (None, location) else ""
    subject, partner = f"`{name}`" if culprit else "a tensor", f"`{other.name}`" if other else "what it meets"
    return Diagnosis(
        "error",
        [name],
        f"{subject} is on {stray.trait}, but {partner} is on {target.trait}",
        fix,
        location,
        detail,
        about=[culprit, other, *(operand.thing for operand in met)],
        causes=[error],
    )


def _made(evidence: Evidence, culprit: Thing, device: str) -> Site | None:
    """The call that put it on its device or, failing that, the line that gave it its name."""
    value = evidence.value_of(culprit)
    if value is None or not value.bindings:
        return None
    if (binding := value.bindings[0]).site.location == evidence.error_location and binding.previous:
        value = binding.previous if binding.previous.bindings else value  # `h = cell(x, h)` failed on the first `h`
    from_loop = any(each.kind is Kind.EACH for each in value.ancestry())
    if not (from_loop or isinstance(culprit, Module)):
        made = operands.origin(
            value, vocabulary.DEVICE_MOVES, lambda thing: operands.trait_of(thing, device_of) == device
        )
        if made:
            return made.site
    return value.bindings[0].site
