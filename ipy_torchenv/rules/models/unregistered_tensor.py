"""The rule `unregistered-tensor`."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Raised, Tensor, bits_of
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.wording import count
from ipy_torchenv.rules.common import operands
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.forward_methods import built_in_forward
from ipy_torchenv.rules.common.plain_attributes import PlainAttribute, folded, is_trained_otherwise, plain_attributes

SUMMARY = "a model keeps a tensor that is neither a parameter nor a buffer"
EXPLANATION = """
A tensor that should learn must be an `nn.Parameter` that is assigned to the module, or kept in an `nn.ParameterList`.
`requires_grad=True` is not enough, and `nn.Parameter(...).to(device)` may be a plain tensor again. A constant that
should follow the model to another device must be a buffer.

A constant is reported only once it has made an op fail. Results cached by `forward`, and tensors whose gradient is
taken by hand, are left alone.
"""
BAD = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.ones(4, requires_grad=True)

model = Scaled()
"""
GOOD = """
class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(4))

model = Scaled()
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    alike: dict[object, list[Diagnosis]] = {}
    for attribute in plain_attributes(evidence):
        tensors = (
            attribute.held.contents(Tensor) if attribute.held.is_container or isinstance(attribute.held, Tensor) else []
        )
        registered = set(attribute.model.all_tensors) if tensors else set()
        tensors = [tensor for tensor in tensors if tensor not in registered]
        found = tensors and (_never_trained(evidence, attribute, tensors) or _left_behind(evidence, attribute, tensors))
        if found:
            alike.setdefault((attribute.owner.type_name, attribute.step), []).append(found)
    yield from map(folded, alike.values())
    for module, site, _ in built_in_forward(evidence, "Parameter".__eq__):
        if re.search(r"Parameter\(torch\.(randn?|zeros|ones|empty|full)\(", site.text) and "False" not in site.text:
            yield Diagnosis(
                "warning",
                [module.name, f"{module.type_name}.forward"],
                f"`{module.type_name}.forward` makes a new `nn.Parameter` on every call",
                "make it once in `__init__`, and assign it to `self`",
                site.location,
                "Each call starts from fresh values, so it never learns.",
                about=[module, *module.all_parameters],
            )


def _never_trained(evidence: Evidence, attribute: PlainAttribute, tensors: list[Tensor]) -> Diagnosis | None:
    assignment, model = attribute.assignment, attribute.model
    if assignment and assignment.context.function not in ("__init__", ""):
        return None  # cached by `forward`
    made = list(assignment.value.ancestry(lambda each: each.site.unit is assignment.site.unit)) if assignment else []
    declared = [each for each in made if each.declared and not each.bindings] if assignment else []
    copied = [tensor for tensor in tensors if declared and not tensor.is_leaf]
    untrained = [tensor for tensor in tensors if tensor.trainable and not evidence.is_optimised(tensor)]
    if not (untrained or copied) or "parameters" in attribute.owner.methods:
        return None
    if is_trained_otherwise(evidence, bits_of(untrained)) or any(each.op == "deepcopy" for each in made):
        return None
    # A model that differentiates with respect to its own attributes keeps inputs there, not weights.
    siblings = set(attribute.owner.plain.values())
    if any(value.thing in siblings for value in evidence.differentiated_for):
        return None
    has_trained = any(tensor.has_grad for tensor in model.all_parameters) or any(
        each.loss.reach & model.bits for each in evidence.backwards
    )
    if untrained and has_trained and not any(tensor.has_grad for tensor in untrained):
        return None  # training does not use its gradient, as with a dummy input for checkpointing
    # Collocation points and other data require grad too, but they come from outside.
    factories = [each for each in made if each.kind is Kind.OP and each.op in vocabulary.FACTORIES]
    from_scratch = any(
        each.op not in ("linspace", "arange", "from_numpy") and _takes_no_data(each) for each in factories
    )
    surely = copied or from_scratch or any(tensor.is_parameter for tensor in untrained)
    error = evidence.raised(Failure.NO_PARAMETERS) if not model.all_parameters else None
    error = error or _misplacement(evidence, attribute, tensors)
    what, fix = _wording(attribute, len(untrained or copied), bool(copied))
    return Diagnosis(
        "error" if error else "warning" if surely else "hint",
        [attribute.name],
        f"`{attribute.name}` {what}",
        fix,
        attribute.location,
        f"It is missing from `{model.name}.parameters()`: no optimizer trains it, and `.to()` does not move it.",
        about=[attribute.owner, *tensors],
        causes=[*tensors, error],
    )


def _takes_no_data(factory: Value) -> bool:
    sources = [each for each in factory.arguments if each.kind is not Kind.CONSTANT and not each.items]
    return "ensor" not in factory.op or not sources


def _wording(attribute: PlainAttribute, number: int, copied: bool) -> tuple[str, str]:
    if attribute.held.is_container:
        wrapper = "nn.ParameterDict" if "dict" in attribute.held.type_name.lower() else "nn.ParameterList"
        what = f"is a plain {attribute.held.type_name} that holds {count(number, 'trainable tensor')}"
        return what, f"keep `nn.Parameter`s in an `{wrapper}(...)`"
    if copied:
        what = "is the result of an op on a trainable tensor, and not a parameter"
        return what, "apply `nn.Parameter(...)` last, after any `.to()` or arithmetic"
    text = attribute.assigned.replace(", requires_grad=True", "").replace(".requires_grad_()", "")
    text = re.sub(r"^[\w.]*Variable\((.*)\)$", r"\1", text)
    return "requires grad but is not an `nn.Parameter`", f"self{attribute.step} = nn.Parameter({text})"


def _misplacement(evidence: Evidence, attribute: PlainAttribute, tensors: list[Tensor]) -> Raised | None:
    """The last error, if one of these tensors met an op on another device or in another precision."""
    model = attribute.model
    for kind, trait in ((Failure.DEVICE, operands.device_of), (Failure.DTYPE, operands.dtype_of)):
        if error := evidence.raised(kind):
            met = operands.involved(error)
            others = [each.trait for each in operands.disagreeing(error, trait) if each.thing not in tensors]
            usual = operands.trait_of(model, trait) or next(iter(others), None)
            # `.to()` changes only floating-point types, and a model in the default type was not converted.
            converted = usual not in (None, "cpu", "float32")
            odd = [t for t in tensors if trait(t) != usual and (trait is operands.device_of or "float" in t.dtype)]
            return error if converted and met.intersection([*odd, attribute.held] if odd else []) else None
    return None


def _left_behind(evidence: Evidence, attribute: PlainAttribute, tensors: list[Tensor]) -> Diagnosis | None:
    assignment = attribute.assignment
    in_constructor = assignment is None or assignment.context.function in ("__init__", "")
    error = _misplacement(evidence, attribute, tensors) if in_constructor else None
    if error is None:
        return None
    given = "..." if attribute.held.is_container else attribute.assigned
    trait = tensors[0].device if evidence.raised(Failure.DEVICE) else tensors[0].dtype
    return Diagnosis(
        "error",
        [attribute.name],
        f"`{attribute.name}` is a plain attribute, so it stayed {'in' if 'float' in trait else 'on'} {trait} "
        f"when `{attribute.model.name}` was converted",
        f'self.register_buffer("{attribute.step[1:]}", {given})',
        attribute.location,
        "`.to()` reaches only parameters and buffers. With `persistent=False`, a buffer stays out of `state_dict()`.",
        about=[attribute.owner, *tensors],
        causes=[*tensors, error],
    )
