"""The rule `non-leaf-param`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Binding, Kind, Value
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.lost_gradients import NO_GRAPH

SUMMARY = "a tensor that should be trained is the result of an op, not a leaf"
EXPLANATION = """
Backward stores gradients only in leaves: tensors that were made, not computed. Any op after `requires_grad=True`, also
`.cuda()` or `* 0.01`, gives a new tensor that is no leaf, and the leaf is left without a name.

The update `w = w - lr * w.grad` does the same: it binds the name to a new tensor. `w -= lr * w.grad` under
`torch.no_grad()` changes the leaf itself.
"""
BAD = """
w = torch.randn(4, requires_grad=True) * 0.01
opt = torch.optim.SGD([w], lr=0.1)
"""
GOOD = """
w = (torch.randn(4) * 0.01).requires_grad_()
opt = torch.optim.SGD([w], lr=0.1)
"""

_REFUSED = "can't optimize a non-leaf Tensor"
_NO_GRADIENT = "'NoneType'"


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    updates = [binding for binding in evidence.flow.bindings if not binding.value.declared]
    found = {each.site: diagnosis for each in updates if (diagnosis := _rebinding_update(evidence, each))}
    yield from found.values()
    results = [value for value in evidence.flow.values if value.thing and value.kind is Kind.OP and not value.declared]
    yield from filter(None, (_op_after_creation(evidence, value) for value in results))
    yield from _in_pyro_store(evidence)


def _op_after_creation(evidence: Evidence, value: Value) -> Diagnosis | None:
    tensor = value.thing
    if not (isinstance(tensor, Tensor) and tensor.requires_grad and not tensor.is_leaf and not tensor.retains_grad):
        return None
    leaf = _nameless_leaf(value)
    if leaf is None:
        return None
    failing = any(value in each.inputs for each in evidence.failed_values)
    error = evidence.raised(f"{_REFUSED}|{_NO_GRADIENT}") if failing else None
    read = any(each.op == ".grad" and each.inputs[0] is value for each in evidence.flow.values[value.order :])
    if not (error or read) and (leaf.bindings or value in evidence.differentiated_for):
        return None
    return Diagnosis(
        "error" if error else "warning" if read else "hint",
        [value.label],
        f"`{value.label}` is not a leaf: {_op_words(value)} comes after it was made to require grad",
        _make_leaf(value),
        value.site.location,
        f"The gradient goes to the tensor before that op: `{value.label}.grad` stays None, and optimizers refuse it.",
        about=[tensor],
        causes=[tensor, error],
    )


def _nameless_leaf(value: Value) -> Value | None:
    """The tensor that was made trainable, if a chain of ops leads to it and no other name still does."""
    name = value.name
    while not value.declared:
        carriers = [source for source in value.inputs if source.reach]
        if value.kind is not Kind.OP or len(carriers) != 1 or value.dropped:
            return None
        value = carriers[0]
        if any(each.name != name for each in value.bindings):
            return None
    return value


def _op_words(value: Value) -> str:
    return f"`.{value.op}()`" if isinstance(value.site.node, ast.Call) else "arithmetic"


def _make_leaf(value: Value) -> str:
    text = value.site.text
    bare = (
        text.replace(", requires_grad=True", "").replace(".requires_grad_()", "").replace(".requires_grad_(True)", "")
    )
    if bare == text or "Variable" in text:
        return "make it require grad last, after the op, with `.requires_grad_()` or `nn.Parameter(...)`"
    leaf = f"{bare}.requires_grad_()" if isinstance(value.site.node, ast.Call) else f"({bare}).requires_grad_()"
    return f"{value.name} = {leaf}" if value.name else leaf


def _rebinding_update(evidence: Evidence, binding: Binding) -> Diagnosis | None:
    value, old = binding.value, binding.previous
    if old is None or value.op not in ("add", "sub") or value.writes or value.inputs[0] is not old or binding.holder:
        return None
    step = value.inputs[-1].ancestry(lambda each: vocabulary.computes(each) or each.op == ".data")
    if not any(each.op == ".grad" and each.inputs[0] is old for each in step):
        return None
    name = binding.name
    later = evidence.flow.values[value.order + 1 :]
    in_loop_variable = any(each.by_loop and each.name == name for each in old.bindings)
    if in_loop_variable:
        alive = any(each.thing for each in old.ancestry()) and not any(value in each.inputs for each in later)
        if not alive or any(value in (each.items or []) for each in evidence.flow.values):
            return None
        error, subjects = None, [*(owner.name for owner in evidence.owners(old.reach)), name]
        detail = "Only the loop variable changes. The parameters stay as they are, and nothing learns."
    else:
        failing = any(value in each.ancestry() for each in evidence.failed_values[-8:])
        error = evidence.raised(f"{NO_GRAPH}|{_NO_GRADIENT}|backward through the graph") if failing else None
        if error is None:
            return None
        subjects = [name]
        detail = f"The new `{name}` is not the leaf that required grad, so the next step finds no gradient for it."
    operator = "-=" if value.op == "sub" else "+="
    return Diagnosis(
        "error" if error else "warning",
        subjects,
        f"the update binds `{name}` to a new tensor instead of changing the trainable one",
        f"with torch.no_grad(): {name} {operator} {value.inputs[-1].site.text}",
        binding.site.location,
        detail,
        about=[value.thing, *evidence.facts.leaves_in(old.reach)],
        causes=[value.thing, error],
    )


def _in_pyro_store(evidence: Evidence) -> Iterator[Diagnosis]:
    for tensor in evidence.facts.of(Tensor):
        if tensor.name.startswith("pyro.param(") and not tensor.is_leaf:
            error = evidence.raised(_REFUSED)
            yield Diagnosis(
                "error",
                [tensor.name],
                f"`{tensor.name}` is not a leaf: its initial value already required grad before its last op",
                "leave out `requires_grad=True`, which Pyro sets itself, then run `pyro.clear_param_store()`",
                _pyro_call(evidence, tensor.name),
                "Pyro stores the tensor as it is given, and an optimizer refuses it.",
                about=[tensor],
                causes=[tensor, error],
            )


def _pyro_call(evidence: Evidence, name: str) -> Location | None:
    for unit in reversed(evidence.flow.units):
        for node in ast.walk(unit.tree):
            match node:
                case ast.Call(ast.Attribute(_, "param"), [ast.Constant(key), _, *_]) if f'("{key!s}")' in name:
                    return unit.location(node.lineno)
    return None
