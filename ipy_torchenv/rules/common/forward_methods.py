"""What the `forward` methods of live modules build, whether or not they have been called."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator

from ipy_torchenv.core.facts import Module
from ipy_torchenv.core.units import Site
from ipy_torchenv.rules.common.evidence import Evidence


def built_in_forward(evidence: Evidence, is_wanted: Callable[[str], bool]) -> Iterator[tuple[Module, Site, str]]:
    """For each class, its first call of a wanted name from `torch.nn`, and how that name is spelt there."""
    modules = [module for module in evidence.facts.of(Module) if "forward" in module.methods]
    for code, module in {module.methods["forward"]: module for module in reversed(modules)}.items():
        if (unit := evidence.flow.unit_of(code)) is None:
            continue
        for method in (node for node in ast.walk(unit.tree) if isinstance(node, ast.FunctionDef)):
            if code.line in [method.lineno, *(decorator.lineno for decorator in method.decorator_list)]:
                calls = [call for call in _made_afresh(method) if _is_from_nn(ast.unparse(call.func), is_wanted)]
                yield from ((module, Site(unit, call), ast.unparse(call.func)) for call in calls[:1])


def _is_from_nn(spelling: str, is_wanted: Callable[[str], bool]) -> bool:
    package, _, name = spelling.rpartition(".")
    return package in ("", "nn", "torch.nn") and is_wanted(name)


def _made_afresh(method: ast.FunctionDef) -> list[ast.Call]:
    """Leaves out what is built once on demand, and a layer whose weights are filled in by hand."""
    nodes = list(ast.walk(method))
    branches = [node for node in nodes if isinstance(node, ast.If) and "self" in ast.unparse(node.test)]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    filled = {ast.unparse(node.value) for node in attributes if node.attr in ("weight", "load_state_dict")}
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in filled]
    excused = {node for statement in [*branches, *assignments] for node in ast.walk(statement)}
    return [node for node in nodes if isinstance(node, ast.Call) and node not in excused]
