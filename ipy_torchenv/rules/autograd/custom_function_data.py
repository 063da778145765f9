"""The rule `custom-function-data`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common.custom_functions import Constant, CustomFunction, WriteIntoArgument
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence

SUMMARY = "a custom Function overwrites a tensor that it is given, or hides its work from a second derivative"
EXPLANATION = """
The gradient that `backward` receives may be shared with other branches of the graph. Writing into it, also through
`.data` or a view, changes their gradients too. A `forward` that writes into its input must say so with
`ctx.mark_dirty`.

With `create_graph=True`, `backward` is itself differentiated. Whatever passes through `.data`, `.detach()` or NumPy
there is a constant, and the second derivative comes out wrong without an error.
"""
BAD = """
class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp_(-1, 1)
"""
GOOD = """
class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1, 1)
"""

_SECOND_ORDER = vocabulary.words("gradgradcheck hessian hvp vhp")


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    classes = [value for value in evidence.flow.values if value.kind is Kind.CLASS and _is_function(value)]
    for cls in {value.op: value for value in classes}.values():
        function = CustomFunction(cls.site)
        if write := function.write_into_argument():
            yield _overwrites(cls.op, write)
        elif _is_differentiated_twice(evidence, cls) and (constant := function.constant_in_backward()):
            yield _hides(cls.op, constant)._replace(causes=[evidence.raised(Failure.NO_GRAPH, Failure.UNUSED_INPUT)])


def _is_function(cls: Value) -> bool:
    return any(base.path.startswith("torch.autograd.") and base.path.endswith("Function") for base in cls.ancestry())


def _overwrites(cls: str, write: WriteIntoArgument) -> Diagnosis:
    if write.method == "forward":
        given, harm = "input", "The caller's tensor changes, unseen by autograd."
    else:
        given, harm = "gradient", "Other branches of the graph may share that tensor, and then get a wrong gradient."
    return Diagnosis(
        "warning",
        [f"{cls}.{write.method}", cls],
        f"`{cls}.{write.method}` writes into the {given} that it was given",
        f"work on a copy: `{write.name} = {write.argument}.clone()`",
        write.site.location,
        harm,
    )


def _is_differentiated_twice(evidence: Evidence, cls: Value) -> bool:
    if any(
        cls in value.ancestry() or value.inputs[0].kind is Kind.FUNCTION
        for value in evidence.flow.ops(*_SECOND_ORDER)
        if value.inputs
    ):
        return True
    twice = [each for each in evidence.backwards if each.call.keyword("create_graph")]
    return any(cls in each.loss.ancestry() for each in twice)


def _hides(cls: str, constant: Constant) -> Diagnosis:
    return Diagnosis(
        "warning",
        [f"{cls}.{constant.method}", cls, f"{cls}.backward"],
        f"`{constant.site.text}` in `{cls}.{constant.method}` is a constant to the second derivative",
        "save the inputs and outputs themselves with `ctx.save_for_backward`, and compute the gradient from "
        "them with torch ops",
        constant.site.location,
        "Its backward is differentiated again, and that gradient is silently incomplete.",
    )
