"""The rule `custom-function-data`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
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

_SHARES = vocabulary.VIEWS | vocabulary.words("data T detach numpy contiguous view_as")
_DROPS = vocabulary.words("data detach numpy item tolist")
_HAS_NO_GRADIENT_ANYWAY = vocabulary.HAS_NO_GRADIENT | vocabulary.HAS_ZERO_GRADIENT | vocabulary.METADATA
_SECOND_ORDER = vocabulary.words("gradgradcheck hessian hvp vhp")


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    classes = [value for value in evidence.flow.values if value.kind is Kind.CLASS and _is_function(value)]
    for cls in {value.op: value for value in classes}.values():
        forward, backward = _method(cls, "forward"), _method(cls, "backward")
        if backward is None:
            continue
        if found := _overwrites(cls, backward) or (forward and _overwrites(cls, forward)):
            yield found
        elif _is_differentiated_twice(evidence, cls) and (found := _hides(cls, backward)):
            yield found._replace(causes=[evidence.raised("does not require grad|appears to not have been used")])


def _is_function(cls: Value) -> bool:
    return any(base.path.startswith("torch.autograd.") and base.path.endswith("Function") for base in cls.ancestry())


def _method(cls: Value, name: str) -> ast.FunctionDef | None:
    body = getattr(cls.site.node, "body", [])
    return next((node for node in body if isinstance(node, ast.FunctionDef) and node.name == name), None)


def _overwrites(cls: Value, method: ast.FunctionDef) -> Diagnosis | None:
    is_forward = method.name == "forward"
    if is_forward and "mark_dirty" in ast.unparse(cls.site.node):
        return None
    # Further arguments of a forward may be numbers, or buffers that are meant to be updated.
    has_context = not (is_forward and _method(cls, "setup_context"))
    given = method.args.args[has_context:][: 1 if is_forward else None]
    shared: dict[str, ast.stmt | None] = dict.fromkeys(argument.arg for argument in given)
    statements = [node for node in ast.walk(method) if isinstance(node, ast.stmt) and not hasattr(node, "body")]
    for statement in sorted(statements, key=lambda node: (node.lineno, node.col_offset)):
        if name := next((name for name in map(_root, _targets_written(statement)) if name in shared), None):
            blamed = Site(cls.site.unit, shared[name] or statement)
            return Diagnosis(
                "warning",
                [f"{cls.op}.{method.name}", cls.op],
                f"`{cls.op}.{method.name}` writes into the {'input' if is_forward else 'gradient'} that it was given",
                f"work on a copy: `{name} = {given[0].arg if shared[name] else name}.clone()`",
                blamed.location,
                "The caller's tensor changes, unseen by autograd."
                if is_forward
                else "Other branches of the graph may share that tensor, and then get a wrong gradient.",
            )
        if isinstance(statement, ast.Assign):
            is_shared = _root(statement.value) in shared
            for target in (node for node in ast.walk(statement.targets[0]) if isinstance(node, ast.Name)):
                if isinstance(target.ctx, ast.Store):
                    shared.update({target.id: statement}) if is_shared else shared.pop(target.id, None)
    return None


def _targets_written(statement: ast.stmt) -> Iterator[ast.expr]:
    for node in ast.walk(statement):
        match node:
            case ast.AugAssign(target) | ast.Subscript(target, _, ast.Store()):
                yield target
            case ast.Call(ast.Attribute(target, name)) if name[-1] == "_" and name[-2:] != "__" and "grad" not in name:
                yield target
            case ast.keyword("out", target):
                yield target


def _root(node: ast.expr) -> str:
    """The variable whose memory this shares."""
    match node:
        case ast.Name(name):
            return name
        case ast.Attribute(inner, name) | ast.Call(ast.Attribute(inner, name)) if name in _SHARES:
            return _root(inner)
        case ast.Subscript(inner, _, ast.Store()) | ast.Subscript(inner, ast.Slice() | ast.Constant()):
            return _root(inner)
    return ""


def _is_differentiated_twice(evidence: Evidence, cls: Value) -> bool:
    if any(
        cls in value.ancestry() or value.inputs[0].kind is Kind.FUNCTION
        for value in evidence.flow.ops(*_SECOND_ORDER)
        if value.inputs
    ):
        return True
    twice = [each for each in evidence.backwards if each.call.keyword("create_graph")]
    return any(cls in each.loss.ancestry() for each in twice)


def _hides(cls: Value, backward: ast.FunctionDef) -> Diagnosis | None:
    if any("once_differentiable" in ast.unparse(decorator) for decorator in backward.decorator_list):
        return None  # it says so itself
    forward = _method(cls, "forward")
    for method, node in [(backward, _dropped_in(backward)), (forward, forward and _saved_without_graph(forward))]:
        if method and node:
            site = Site(cls.site.unit, node)
            return Diagnosis(
                "warning",
                [f"{cls.op}.{method.name}", cls.op, f"{cls.op}.backward"],
                f"`{site.text}` in `{cls.op}.{method.name}` is a constant to the second derivative",
                "save the inputs and outputs themselves with `ctx.save_for_backward`, and compute the gradient from "
                "them with torch ops",
                site.location,
                "Its backward is differentiated again, and that gradient is silently incomplete.",
            )
    return None


def _dropped_in(method: ast.AST) -> ast.expr | None:
    def is_constant_anyway(node: ast.AST) -> bool:
        called = getattr(getattr(node, "func", node), "attr", "")
        return isinstance(node, ast.Compare) or called in _HAS_NO_GRADIENT_ANYWAY or called in ("shape", "print")

    exempt = {inner for node in ast.walk(method) if is_constant_anyway(node) for inner in ast.walk(node)}
    for node in ast.walk(method):
        match node:
            case ast.Attribute(_, name) if name in _DROPS and node not in exempt:
                return node
            case ast.Call(ast.Attribute(_, "no_grad")):
                return node
    return None


def _saved_without_graph(forward: ast.FunctionDef) -> ast.expr | None:
    context = forward.args.args[0].arg if forward.args.args else ""
    for node in ast.walk(forward):
        match node:
            case ast.Call(ast.Attribute(_, "save_for_backward")) | ast.Assign([ast.Attribute(ast.Name(), _)]):
                if ast.unparse(node).startswith(context) and (dropped := _dropped_in(node)):
                    return dropped
    return None
