"""The rule `dtype-mismatch`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Module, Raised, Tensor
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.rules.common import operands
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.operands import Operand, dtype_of

SUMMARY = "an op is given a tensor of the wrong dtype"
EXPLANATION = """
Layers and matrix products do not convert between dtypes. NumPy's floats are float64 while torch's are float32, and
`torch.arange` and `torch.tensor` make integers from integers. Class labels and embedding indices must be int64.

This rule explains the error just raised, and follows the tensor back to the line at which it got its dtype.
"""
BAD = """
model = nn.Linear(4, 1)
x = torch.from_numpy(np.ones((2, 4)))
out = model(x)
"""
GOOD = """
model = nn.Linear(4, 1)
x = torch.from_numpy(np.ones((2, 4))).float()
out = model(x)
"""

_CASTS = {"float32": ".float()", "float64": ".double()", "float16": ".half()", "int64": ".long()"}
# The argument that must hold integers, by torch's function.
_WANTS_INDICES = {"cross_entropy": "target", "nll_loss": "target", "embedding": "input", "embedding_bag": "input"}


class _Clash(NamedTuple):
    stray: Operand
    wanted: str
    other: Operand | None = None


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    error = evidence.raised(Failure.DTYPE)
    clash = error and (
        _wrong_indices(error) or _between_operands(error) or _in_backward(evidence) or _lone_integer(error)
    )
    if not (error and clash):
        return
    stray, wanted, other = clash
    culprit = operands.as_user_knows(stray, error, dtype_of)
    is_named = other and (other.is_weight or not other.thing.local)
    partner = operands.as_user_knows(other, error, dtype_of) if other and is_named else None
    cast = _CASTS.get(wanted, f".to(torch.{wanted})")
    value = culprit and evidence.value_of(culprit)
    discarded = culprit and operands.discarded_conversion(evidence, culprit, vocabulary.DTYPE_CASTS)
    made = value and operands.origin(
        value, vocabulary.DTYPE_CASTS - {"to"}, lambda thing: operands.trait_of(thing, dtype_of) == stray.trait
    )
    detail = ""
    if discarded:
        fix, location = f"{discarded.inputs[0].label} = {discarded.site.text}", discarded.site.location
        detail = f"`{discarded.site.text}` returns a new tensor, which is not kept."
    elif made and not isinstance(culprit, Module):
        fix, location = f"write `{made.site.text}{cast}`", made.site.location
        from_numpy = stray.trait == "float64" and made.op in ("from_numpy", "tensor", "as_tensor")
        detail = (
            "NumPy's floats are float64, and the tensor keeps that."
            if from_numpy and "dtype" not in made.keywords
            else ""
        )
    else:
        fix = operands.conversion(culprit, cast)
        location = value.bindings[0].site.location if value and value.bindings else evidence.error_location
    name = culprit.name if culprit else partner.name if partner else stray.text
    expectation = f"`{partner.name}` is {wanted}" if partner else f"the op at {evidence.error_location} needs {wanted}"
    yield Diagnosis(
        "error",
        [name],
        f"{f'`{name}`' if culprit else 'an input'} is {stray.trait}, but {expectation}",
        fix,
        location,
        detail,
        about=[culprit, partner],
        causes=[error],
    )


def _wrong_indices(error: Raised) -> _Clash | None:
    for frame in error.frames[-1:]:
        name = _WANTS_INDICES.get(frame.code.function, "")
        indices, scores = frame.variables.get(name), frame.variables.get("input")
        if isinstance(indices, Tensor) and indices.dtype != "int64" and not frame.user_defined:
            probabilities = name == "target" and isinstance(scores, Tensor) and scores.shape == indices.shape
            return None if probabilities else _Clash(Operand(name, indices, indices.dtype), "int64")
    return None


def _between_operands(error: Raised) -> _Clash | None:
    met = [operand for operand in operands.disagreeing(error, dtype_of) if operand.trait != "bool"]
    floats = [operand for operand in met if "float" in operand.trait]
    if not floats:
        return None
    right = max(
        floats, key=lambda operand: (operand.is_weight and not _is_odd_layer(operand), operand.trait == "float32")
    )
    strays = [operand for operand in met if operand.trait != right.trait]
    return _Clash(max(strays, key=lambda operand: "float" in operand.trait), right.trait, right) if strays else None


def _is_odd_layer(operand: Operand) -> bool:
    """Whether it differs from most of the model that it is in."""
    model = operand.thing.variable
    return isinstance(model, Module) and operands.trait_of(model, dtype_of) != operand.trait


def _in_backward(evidence: Evidence) -> _Clash | None:
    """A loss that took a target of another dtype may raise only in its backward."""
    error, backward = evidence.facts.error, evidence.failed_backward
    if not (error and backward):
        return None
    found, expected = error.classified.dtype("found"), error.classified.dtype("expected")
    data = (value.thing for value in backward.loss.ancestry() if not value.reach)
    target = next((thing for thing in data if isinstance(thing, Tensor) and thing.dtype == found), None)
    return _Clash(Operand(target.name, target, target.dtype), expected) if target and expected else None


def _lone_integer(error: Raised) -> _Clash | None:
    """`labels.mean()` and the like."""
    met = operands.operands_in(error.user_frames[-1], dtype_of) if error.user_frames else []
    integers = [operand for operand in met if "float" not in operand.trait]
    return _Clash(integers[0], "float32") if error.is_any(Failure.WANTS_FLOAT) and len(integers) == 1 else None
