"""Puts a cut into words, for the rules that report one."""

from __future__ import annotations

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.flow import Value
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common.evidence import Diagnosis, names
from ipy_torchenv.rules.common.lost_gradients import Lost

USE_THE_SCORES = (
    "compute the loss from the scores, or from `softmax` or `sigmoid` of them; keep hard decisions for metrics"
)


def at_the_cut(lost: Lost) -> Diagnosis:
    result = lost.term or lost.loss
    on_the_way = result.between(lost.cut)
    nearest = [value.name for value in [*on_the_way, *lost.cut.inputs[:1]] if value.bindings][:1]
    victims = names(lost.victims)
    cut_off = result if result.bindings else lost.loss
    return Diagnosis(
        lost.severity,
        [result.name, *nearest, lost.loss.label, *victims],
        f"`{spelling(lost.cut)}` cuts `{cut_off.label}` off from {quoted(victims) or 'the parameters'}",
        remedy(lost.cut, on_the_way),
        lost.cut.site.location,
        lost.consequence,
        lost.about,
        lost.causes,
    )


def spelling(cut: Value) -> str:
    if cut.path:
        return f"{cut.path.removeprefix('builtins.')}(...)"
    if cut.op in ("compare", "[1]"):
        return cut.site.text if cut.op == "compare" else f"{cut.inputs[0].op}(...).indices"
    return cut.op if cut.op.startswith(".") else f".{cut.op}()"


def remedy(cut: Value, on_the_way: list[Value]) -> str:
    if cut.op == "sample":
        return "use `.rsample()`, or for a discrete distribution put `.log_prob()` of the sample into the loss"
    if cut.op == "compare":
        return "use a smooth step, such as `torch.sigmoid(steepness * (a - b))`; keep hard decisions for metrics"
    if vocabulary.has_no_gradient(cut):
        return USE_THE_SCORES
    if cut.path.startswith("torch."):
        joined = any(argument.items for argument in cut.arguments)
        return "join the tensors with `torch.stack(...)`" if joined else "use the tensor as it is; it needs no wrapping"
    if any(value.op == "numpy" or value.path.startswith(("numpy", "math")) for value in on_the_way):
        return "compute this with torch functions, on the tensor itself"
    if any(value.path == "torch.tensor" for value in on_the_way):
        return f"leave out `{spelling(cut)}`, and use `torch.stack(...)` or the tensor itself for `torch.tensor(...)`"
    return f"leave out `{spelling(cut)}` here, and compute with the tensor itself"
