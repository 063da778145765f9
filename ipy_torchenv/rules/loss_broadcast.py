"""The rule `loss-broadcast`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.rules.common import layers
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence

SUMMARY = "a loss compares every prediction with every target, because their shapes broadcast"
EXPLANATION = """
Predictions of shape `[N, 1]` and targets of shape `[N]` broadcast to `[N, N]`. The loss is then smallest for a model
that always predicts the mean, and that is what it learns.
"""
BAD = """
model, x, y = nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8)
loss = nn.MSELoss()(model(x), y)
loss.backward()
"""
GOOD = """
model, x, y = nn.Linear(4, 1), torch.randn(8, 4), torch.randn(8)
loss = nn.MSELoss()(model(x).squeeze(1), y)
loss.backward()
"""

_ELEMENTWISE = layers.SAME_NUMBERS | vocabulary.words(
    "detach .data relu sigmoid tanh exp log abs neg softplus clamp ReLU Sigmoid Tanh Softplus Dropout"
)
_PICKS = vocabulary.words("min max amin amax topk logsumexp softmax exp")  # as for the nearest of all pairs
_COLUMN, _VECTOR = (-1, 1), (-1,)  # -1 is the batch

Shape = tuple[int, ...]


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    found: dict[Site, Diagnosis] = {}
    for backward in evidence.current_backwards:
        behind = list(backward.loss.ancestry(lambda value: bool(value.reach)))
        for value in behind:
            pair = layers.operands_of(value)[:2]
            is_loss = vocabulary.as_function(layers.kind_of(value)) in vocabulary.ELEMENTWISE_LOSSES
            if len(pair) == 2 and value.reach and (is_loss or _is_error_by_hand(value, pair, behind)):
                first, second = map(_shape, pair)
                if first and second and vocabulary.is_outer_product(first, second):
                    found.setdefault(value.site, _diagnosis(value, pair, first, second))
    yield from found.values()
    for misfit in evidence.recording.misfits if not found else ():
        if misfit.shapes:
            on_line = evidence.names_at(misfit.code)
            yield Diagnosis(
                "warning",
                [*on_line[1:][::-1], *on_line[:1]],
                f"`{misfit.op}` compares shapes {' and '.join(map(_text, misfit.shapes))}, which broadcast",
                "give both the same shape, with `.squeeze(-1)` on the one that has a dimension more",
                evidence.locate(misfit.code),
                "Every prediction is compared with every target, so the model learns their mean.",
            )


def _is_error_by_hand(value: Value, pair: list[Value], behind: list[Value]) -> bool:
    """`(pred - y) ** 2`. With `a[:, None] - b`, the table of all pairs is meant."""
    squared = any(each.op in ("pow", "abs", "square") and each.inputs[0] is value for each in behind if each.inputs)
    on_purpose = any(not each.bindings and _reshaped(each) == _COLUMN for each in pair)
    if value.op == "sub" and squared and any(each.op in _PICKS and value in each.ancestry() for each in behind):
        return False
    return value.op == "sub" and squared and not on_purpose and not all(each.reach for each in pair)


def _shape(value: Value, depth: int = 0) -> Shape | None:
    if isinstance(value.thing, Tensor):
        return value.thing.shape
    inner = (layers.operands_of(value) or value.inputs)[:1]
    if depth > 20 or not inner:
        return None
    if reshaped := _reshaped(value):
        return reshaped
    if value.op == "batch":
        shape = _shape(inner[0], depth + 1)
        return shape and (-1, *shape[1:])
    if value.op == "squeeze":
        return _VECTOR if _is_column(_shape(inner[0], depth + 1)) else None
    if value.op == "unsqueeze" and value.arguments and value.arguments[-1].payload in (1, -1):
        return _COLUMN if len(_shape(inner[0], depth + 1) or ()) == 1 else None
    if value.op in _ELEMENTWISE:
        return _shape(inner[0], depth + 1)
    return _COLUMN if _gives_one_output(value) and len(_source_shape(value) or _COLUMN) == 2 else None


def _reshaped(value: Value) -> Shape | None:
    sizes = tuple(each.payload for each in value.arguments)
    if value.op in ("view", "reshape") and sizes in (_COLUMN, _VECTOR):
        return sizes
    node = value.site.node
    if (
        value.kind is Kind.PART
        and isinstance(node, ast.Subscript)
        and ast.unparse(node.slice) in (":, None", "(:, None)")
    ):
        return _COLUMN if len(_shape(value.inputs[0]) or ()) == 1 else None
    return _VECTOR if value.op in ("flatten", "ravel") and len(layers.operands_of(value)) == 1 else None


def _gives_one_output(value: Value) -> bool:
    if layer := layers.layer_of(value):
        last = layers.last_layer(layer)
        weight = last.parameters.get(".weight")
        return last.type_name == "Linear" and weight is not None and (weight.shape or (0,))[0] == 1
    made = value.inputs[0]
    return value.kind is Kind.APPLY and made.op == "Linear" and [each.payload for each in made.arguments[1:2]] == [1]


def _source_shape(value: Value) -> Shape | None:
    """That of the data at the start of a chain of layers. A single sample gives `[1]`, and no column."""
    while value.thing is None and value.op != "batch" and (inner := layers.operands_of(value)):
        value = inner[0]
    shape = _shape(value) if value.thing or value.op == "batch" else (1,) if value.kind is Kind.EACH else None
    return shape if shape is None or len(shape) < 2 else None


def _is_column(shape: Shape | None) -> bool:
    return shape is not None and len(shape) == 2 and shape[1] == 1


def _diagnosis(loss: Value, pair: list[Value], first: Shape, second: Shape) -> Diagnosis:
    longer = pair[0] if len(first) > len(second) else pair[1]
    return Diagnosis(
        "warning",
        [*(each.name or each.label for each in pair), *(each.label for each in pair), loss.name],
        f"`{pair[0].label}` has shape {_text(first)} and `{pair[1].label}` {_text(second)}, which broadcast",
        f"give both the same shape, with `{longer.label}.squeeze(-1)`",
        loss.site.location,
        "Every prediction is compared with every target, so the model learns their mean.",
        about=[loss.thing, *(each.thing for each in pair)],
    )


def _text(shape: Shape) -> str:
    return f"[{', '.join('N' if size < 0 else str(size) for size in shape)}]"
