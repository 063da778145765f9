"""What the `forward` methods of live modules build, whether or not they have been called."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from ipy_torchenv.core.facts import Module
from ipy_torchenv.core.units import Site, Unit
from ipy_torchenv.rules.common.evidence import Evidence

_FILLING = ("weight", "load_state_dict", "parameters", "requires_grad_")


def forward_methods(evidence: Evidence) -> list[tuple[Module, Unit, ast.FunctionDef]]:
    """The source of each class's `forward`, with the first module of that class."""
    return evidence.once(_all_forward_methods)


def _all_forward_methods(evidence: Evidence) -> list[tuple[Module, Unit, ast.FunctionDef]]:
    found = []
    functions: dict[Unit, list[ast.FunctionDef]] = {}
    modules = [module for module in evidence.facts.of(Module) if "forward" in module.methods]
    for code, module in {module.methods["forward"]: module for module in reversed(modules)}.items():
        if (unit := evidence.flow.unit_of(code)) is None:
            continue
        if unit not in functions:
            functions[unit] = [node for node in ast.walk(unit.tree) if isinstance(node, ast.FunctionDef)]
        for method in functions[unit]:
            if code.line in [method.lineno, *(decorator.lineno for decorator in method.decorator_list)]:
                found.append((module, unit, method))
    return found


def built_in_forward(evidence: Evidence, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Module, Site, str]]:
    """For each class, its first call of a wanted name from `torch.nn`, and how that name is spelt there."""
    for module, unit, method in forward_methods(evidence):
        calls = [call for call in _made_afresh(method) if is_wanted(_name_in_nn(evidence, call))]
        yield from ((module, Site(unit, call), ast.unparse(call.func)) for call in calls[:1])


def _name_in_nn(evidence: Evidence, call: ast.Call) -> str:
    package, _, name = ast.unparse(call.func).rpartition(".")
    imported = evidence.flow.variables.get(name)
    return name if package in ("nn", "torch.nn") or (not package and imported and "torch.nn" in imported.path) else ""


def _made_afresh(method: ast.FunctionDef) -> list[ast.Call]:
    """Leaves out what is built once on demand, what is frozen, and a layer whose weights are filled in by hand."""
    nodes = list(ast.walk(method))
    own = method.args.args[0].arg if method.args.args else "self"
    filled = {ast.unparse(node.value) for node in nodes if isinstance(node, ast.Attribute) and node.attr in _FILLING}

    def is_excuse(node: ast.AST) -> bool:
        match node:
            case ast.If(test) | ast.IfExp(test):
                return any(isinstance(each, ast.Name) and each.id == own for each in ast.walk(test))
            case ast.Assign([target, *_]):
                return ast.unparse(target) in filled
            case ast.Call(function, _, keywords):
                no_weights = any("affine=False" in ast.unparse(keyword) for keyword in keywords)
                return no_weights or getattr(function, "attr", "") == "requires_grad_"
        return isinstance(node, ast.BoolOp | ast.ExceptHandler)

    excused = {inner for node in filter(is_excuse, nodes) for inner in ast.walk(node)}
    return [node for node in nodes if isinstance(node, ast.Call) and node not in excused]
