"""The rule `graph-cut`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.flow import Value
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names
from ipy_torchenv.rules.common.lost_gradients import lost_gradients

SUMMARY = "an op cuts the graph between the loss and parameters that should learn"
EXPLANATION = """
`.item()`, `.numpy()`, `.tolist()`, `.data`, `.detach()`, `float(...)` and `torch.tensor(...)` keep a value and drop
its history. Ops such as `argmax` and `sample()` have no gradient to begin with. Nothing before such an op learns from
what comes after it.

A cut is reported if it leaves the loss without a graph, leaves parameters of a stepping optimizer without any
gradient, or makes a term of the loss constant. A detached target, a straight-through estimator and a value kept for
logging are none of these.
"""
BAD = """
model = nn.Linear(4, 1)
losses = [model(x).pow(2).sum() for x in torch.ones(3, 4)]
loss = torch.tensor(losses).mean()
loss.backward()
"""
GOOD = """
model = nn.Linear(4, 1)
losses = [model(x).pow(2).sum() for x in torch.ones(3, 4)]
loss = torch.stack(losses).mean()
loss.backward()
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    for lost in lost_gradients(evidence):
        if lost.off is None:
            result = lost.term or lost.loss
            on_the_way = result.between(lost.cut)
            nearest = [value.name for value in [*on_the_way, *lost.cut.inputs[:1]] if value.bindings][:1]
            victims = names(lost.victims)
            cut_off = result if result.bindings else lost.loss
            yield Diagnosis(
                lost.severity,
                [result.name, *nearest, lost.loss.label, *victims],
                f"`{_spelling(lost.cut)}` cuts `{cut_off.label}` off from {quoted(victims) or 'the parameters'}",
                _fix(lost.cut, on_the_way),
                lost.cut.site.location,
                lost.consequence,
                lost.about,
                lost.causes,
            )


def _spelling(cut: Value) -> str:
    if cut.path:
        return f"{cut.path.removeprefix('builtins.')}(...)"
    if cut.op in ("compare", "[1]"):
        return cut.site.text if cut.op == "compare" else f"{cut.inputs[0].op}(...).indices"
    return cut.op if cut.op.startswith(".") else f".{cut.op}()"


def _fix(cut: Value, on_the_way: list[Value]) -> str:
    if cut.op == "sample":
        return "use `.rsample()`, or for a discrete distribution put `.log_prob()` of the sample into the loss"
    if cut.op == "compare":
        return "use a smooth step, such as `torch.sigmoid(steepness * (a - b))`; keep hard decisions for metrics"
    if vocabulary.has_no_gradient(cut):
        return (
            "compute the loss from the scores, or from `softmax` or `sigmoid` of them; keep hard decisions for metrics"
        )
    if cut.path.startswith("torch."):
        joined = any(argument.items for argument in cut.arguments)
        return "join the tensors with `torch.stack(...)`" if joined else "use the tensor as it is; it needs no wrapping"
    if any(value.op == "numpy" or value.path.startswith(("numpy", "math")) for value in on_the_way):
        return "compute this with torch functions, on the tensor itself"
    if any(value.path == "torch.tensor" for value in on_the_way):
        return f"leave out `{_spelling(cut)}`, and use `torch.stack(...)` or the tensor itself for `torch.tensor(...)`"
    return f"leave out `{_spelling(cut)}` here, and compute with the tensor itself"
