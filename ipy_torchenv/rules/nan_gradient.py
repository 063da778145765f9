"""The rule `nan-gradient`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Tensor, bits_of
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.recording import Origin
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common import layers
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names

SUMMARY = "gradients or weights have become NaN or infinite"
EXPLANATION = """
One NaN spreads to every weight within a step or two. It starts in the data, in the forward pass (`log(0)`, `0 / 0`, a
softmax over a row that is all `-inf`), or only in backward, where `sqrt`, `acos` and `std` are infinitely steep at the
edge of their domain. `torch.where` does not shield the branch that it leaves out.

Run the cell under `%%check_graph` to find the first op. Without a recording, a line is named only if just one op on
the way to the loss can be the cause.
"""
BAD = """
w = torch.zeros(4, requires_grad=True)
length = w.pow(2).sum().sqrt()
length.backward()
"""
GOOD = """
w = torch.zeros(4, requires_grad=True)
length = (w.pow(2).sum() + 1e-8).sqrt()
length.backward()
"""

_BAD = ("nan", "inf")
_RECORD = "run the cell again from fresh weights under `%%check_graph`, which finds the first op"
_OTHERWISE = "check the range of what it is given"
_FIXES = {
    "sqrt rsqrt pow norm std cdist": "keep its argument away from zero, as in `(x + 1e-8).sqrt()`",
    "log log2 log10 log1p": "use `log_softmax` or `logsigmoid`, or keep its argument positive with `.clamp_min(1e-8)`",
    "div reciprocal": "keep the divisor away from zero, with `.clamp_min(1e-8)` or `+ 1e-8`",
    "acos asin arccos arcsin atanh": "keep its argument inside the range, with `.clamp(-1 + 1e-6, 1 - 1e-6)`",
    "softmax log_softmax logsumexp multi_head_attention_forward": "see that no row is masked whole, or mask with a "
    "large finite number such as -1e9",
    "exp": "limit its argument, or use `softplus` or `logsumexp`, which do not overflow",
    "mean cross_entropy nll_loss": "skip a batch in which nothing is selected",
}


class _Cause(NamedTuple):
    subjects: list[str]
    sentence: str
    fix: str
    location: Location | None = None


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    facts, bad_step = evidence.facts, evidence.recording.bad_step
    # A GradScaler lets gradients overflow on purpose, and skips those steps.
    scales = any(thing.type_name == "GradScaler" for thing in facts.things) or bool(evidence.flow.ops("GradScaler"))
    spoilt = [leaf for leaf in facts.leaves if leaf.name and _is_spoilt(evidence, leaf, scales)]
    if not spoilt and (bad_step is None or (scales and not bad_step.earliest)):
        return
    first = evidence.recorded_bits(bad_step.leaves) if bad_step else 0
    owners = evidence.owners(first or bits_of(spoilt))
    cause = _recorded(evidence) or _in_data(evidence, spoilt) or _only_suspect(evidence, spoilt)
    cause = cause or _Cause([], "", f"{_RECORD}; if the loss grows first, lower the learning rate")
    weights = any(leaf.values in _BAD for leaf in spoilt)
    states = {leaf.values if weights else leaf.gradient for leaf in spoilt}
    state = "infinite" if "inf" in states and "nan" not in states else "NaN"
    when = ""
    if bad_step and bad_step.earliest:
        exact = bad_step.earliest == bad_step.latest
        when = (
            f"It began at step {bad_step.latest:,}."
            if exact
            else f"It began between steps {bad_step.earliest:,} and {bad_step.latest:,}."
        )
    yield Diagnosis(
        "warning",
        [*cause.subjects[:3], *names(owners)],
        f"the {'weights' if weights else 'gradients'} of {quoted(names(owners)) or 'a model'} are {state}",
        cause.fix + "; then start from fresh weights" * (weights and bool(cause.sentence)),
        cause.location,
        " ".join(filter(None, [cause.sentence, when])),
        about=[*spoilt, *owners],
        causes=[*spoilt, evidence.raised(r"(?i)\bnan\b|satisfy the constraint|between 0 and 1")],
    )


def _is_spoilt(evidence: Evidence, leaf: Tensor, scales: bool) -> bool:
    """A weight that is infinite with a sound gradient may be a mask; one that never trained, uninitialised memory."""
    if leaf.gradient in _BAD:
        return not scales or leaf.values == "nan"
    if leaf.values != "nan":
        return False
    was_trained = leaf.bit & evidence.facts.optimised or any(each.loss.reach & leaf.bit for each in evidence.backwards)
    return bool(was_trained)


def _fix(op: str) -> str:
    known = (fix for ops, fix in _FIXES.items() if op in ops.split())
    return next(known, _OTHERWISE)


def _recorded(evidence: Evidence) -> _Cause | None:
    origin: Origin | None = evidence.recording.origin
    if origin is None:
        return None
    on_line = evidence.names_at(origin.code)
    if origin.stage == "data":
        spoilt = [tensor for tensor in evidence.facts.of(Tensor) if tensor.values in _BAD and not tensor.requires_grad]
        sentence = f"What goes into `{origin.op}` here is not finite already."
        fix = "clean the data, for instance with `torch.nan_to_num`, or drop those rows"
        return _in_data(evidence, evidence.facts.leaves) or _Cause(
            [*names(spoilt), *on_line], sentence, fix, evidence.locate(origin.code)
        )
    overflows = _fix(origin.op) is _OTHERWISE or (origin.op, origin.what, origin.stage) == ("pow", "inf", "forward")
    if overflows and (bad_step := evidence.recording.bad_step) and bad_step.latest > 1:
        made = evidence.trainings[-1].made if evidence.trainings else None
        sentence = (
            f"The values grew from step to step, until `{origin.op}` at {evidence.locate(origin.code)} overflowed."
        )
        fix = "lower the learning rate, normalise the data, or clip the gradients"
        return _Cause([made.label] if made else [], sentence, fix, made.site.location if made else None)
    what = "NaN" if origin.what == "nan" else "infinite value"
    sentence = f"The first {what} comes from {'the backward of ' * (origin.stage == 'backward')}`{origin.op}`."
    replayed = [
        value
        for value in evidence.flow.values
        if value.op == origin.op and origin.code and value.site.covers(origin.code)
    ]
    near = _named_near(replayed[-1]) if replayed else []
    return _Cause([*dict.fromkeys([*near, *on_line])], sentence, _fix(origin.op), evidence.locate(origin.code))


def _behind(evidence: Evidence, spoilt: list[Tensor]) -> list[Value]:
    losses = [each.loss for each in evidence.current_backwards if each.loss.reach & bits_of(spoilt)]
    return list(dict.fromkeys(value for loss in losses for value in loss.ancestry()))


def _in_data(evidence: Evidence, spoilt: list[Tensor]) -> _Cause | None:
    """The earliest tensor with a NaN that was not computed from the weights."""
    data = [
        value
        for value in _behind(evidence, spoilt)
        if isinstance(value.thing, Tensor) and value.thing.values == "nan" and value.kind is not Kind.EACH
        if not any(each.reach or each.dropped for each in value.ancestry())
    ]
    if not data:
        return None
    value = min(data, key=lambda value: value.order)
    return _Cause(
        [value.label],
        f"`{value.label}` contains NaN before the model sees it.",
        "fill in or drop the missing values; in a normalisation, keep the divisor away from zero",
        value.current.site.location,
    )


def _only_suspect(evidence: Evidence, spoilt: list[Tensor]) -> _Cause | None:
    suspects = {value.site: value for value in _behind(evidence, spoilt) if value.reach and _is_singular(value)}
    if len(suspects) != 1:
        return None
    (value,) = suspects.values()
    op = vocabulary.as_function(layers.kind_of(value))
    sentence = f"Of the ops on the way to the loss, only `{op}` has a point at which it or its gradient is undefined."
    return _Cause(_named_near(value), sentence, _fix(op), value.site.location)


def _is_singular(value: Value) -> bool:
    operands = layers.operands_of(value)
    op = vocabulary.as_function(layers.kind_of(value))
    if op in ("softmax", "log_softmax") and operands:
        return any(
            each.op.startswith("masked_fill") and "inf" in each.site.text
            for each in operands[0].ancestry(lambda each: each.kind is Kind.OP)
        )
    if op == "pow":
        return len(operands) == 2 and type(operands[1].payload) is float and not operands[1].payload.is_integer()
    argument = operands[-1] if op == "div" and operands else operands[0] if operands else None
    if op not in vocabulary.SINGULAR or argument is None or not argument.reach:
        return False
    is_shifted = argument.op == "add" and any(type(each.payload) in (int, float) for each in argument.inputs)
    return not (is_shifted or argument.op.startswith("clamp"))


def _named_near(value: Value) -> list[str]:
    given = (
        each.name for each in value.ancestry(lambda each: each is value or not each.bindings) if not each.is_module
    )
    return [name for name in dict.fromkeys(given) if name][:3]
