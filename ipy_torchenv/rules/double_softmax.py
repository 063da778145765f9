"""The rule `double-softmax`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Module
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common import layers
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence

SUMMARY = "probabilities go into a loss that expects raw scores"
EXPLANATION = """
`cross_entropy` applies a softmax itself, and `binary_cross_entropy_with_logits` a sigmoid. Given probabilities, they
squash them again: the loss cannot get near zero, and gradients are small. `nll_loss` expects log-probabilities.
"""
BAD = """
model = nn.Sequential(nn.Linear(4, 3), nn.Softmax(dim=1))
loss = nn.CrossEntropyLoss()(model(torch.ones(2, 4)), torch.tensor([0, 2]))
loss.backward()
"""
GOOD = """
model = nn.Sequential(nn.Linear(4, 3))
loss = nn.CrossEntropyLoss()(model(torch.ones(2, 4)), torch.tensor([0, 2]))
loss.backward()
"""

_KEEPS_VALUES = vocabulary.VIEWS | layers.SAME_NUMBERS | {"Flatten"}


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    seen: set[object] = set()
    for backward in evidence.current_backwards:
        for loss in backward.loss.ancestry(lambda value: bool(value.reach)):
            wrong = vocabulary.WANTS_SCORES.get(vocabulary.as_function(layers.kind_of(loss)), ())
            given = (
                loss.keywords.get("logits") if loss.op == "Categorical" else next(iter(layers.operands_of(loss)), None)
            )
            squash = _squash(given) if wrong and given and loss.reach and not _only_picks(loss) else None
            if squash and vocabulary.as_function(layers.kind_of(squash)) in wrong:
                found = _diagnosis(evidence, loss, squash)
                if found.location not in seen:
                    seen.add(found.location)
                    yield found
    for misfit in evidence.recording.misfits if not seen else ():
        if misfit.squashed_by:
            yield Diagnosis(
                "warning",
                [*evidence.names_at(misfit.squashed_at)[:2], *evidence.names_at(misfit.code)],
                f"the result of `{misfit.squashed_by}` goes into `{misfit.op}`, {_expectation(misfit.op)}",
                _fix(misfit.op, f"`{misfit.squashed_by}`"),
                evidence.locate(misfit.squashed_at),
                f"The loss is computed at {evidence.locate(misfit.code)}.",
            )


def _only_picks(loss: Value) -> bool:
    """Unreduced, `nll_loss` is a way of picking each row's true class."""
    return loss.op == "nll_loss" and loss.keyword("reduction") == "none"


def _squash(value: Value) -> Value | None:
    while value.inputs and (value.op in _KEEPS_VALUES or (value.kind is Kind.PART and value.op == "[?]")):
        value = (layers.operands_of(value) or value.inputs)[0]
    return value if value.kind in (Kind.OP, Kind.APPLY) else None


def _diagnosis(evidence: Evidence, loss: Value, squash: Value) -> Diagnosis:
    called = layers.layer_of(squash)
    layer = called and layers.last_layer(called)
    made = (layer and evidence.value_of(layer)) or (squash.inputs[0] if squash.kind is Kind.APPLY else None)
    # A layer of a Sequential has no line of its own on which it is called.
    is_listed = made is not None and not made.bindings and (made.kind is Kind.OP or layer is not called)
    site = made.site if made and is_listed else squash.site
    near = [each.thing for value in [squash, *squash.inputs] for each in value.inputs[:1] if each.thing]
    model = (layer or next((each for each in near if isinstance(each, Module)), Module(""))).variable
    name = f"`{layer.name}`" if layer and layer.name else f"`{layers.kind_of(squash)}`"
    function = vocabulary.as_function(layers.kind_of(loss))
    return Diagnosis(
        "warning",
        [
            layer.name if layer else "",
            squash.name,
            model.name,
            layers.method_of(squash),
            layers.operands_of(loss)[0].name if layers.operands_of(loss) else "",
        ],
        f"the result of {name} goes into `{layers.kind_of(loss)}`, {_expectation(function)}",
        _fix(function, name),
        site.location,
        f"The loss is computed at {loss.site.location}." if loss.site.location != site.location else "",
        about=[layer, model, *evidence.facts.leaves_in(squash.reach)],
    )


def _expectation(loss: str) -> str:
    return "which expects log-probabilities" if loss == "nll_loss" else "which expects raw scores"


def _fix(loss: str, squash: str) -> str:
    if loss == "nll_loss":
        return f"use `log_softmax` in place of {squash}"
    return f"leave out {squash} for the loss, and apply it only where you need probabilities"
