"""Searches all source, also code that the replay has not entered."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from ipy_torchenv.core import syntax
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.units import Site, called_name
from ipy_torchenv.rules.common.evidence import Evidence


class KeyedCall(NamedTuple):
    """As `pyro.param("scale", torch.ones(1))`."""

    site: Site
    function: str  # as typed
    key: str
    argument: str  # the second, in a standard spelling


def keyed_calls(evidence: Evidence, name: str) -> list[KeyedCall]:
    found = []
    for site in _mentioning(evidence, name):
        match site.node:
            case ast.Call(function, [ast.Constant(key), argument, *_]) if called_name(site.node) == name:
                found.append(KeyedCall(site, ast.unparse(function), str(key), ast.unparse(argument)))
    return found


def attribute_assignments(evidence: Evidence, name: str) -> list[Site]:
    return evidence.once(_attribute_assignments).get(name, [])


def additions_to(evidence: Evidence, name: str) -> list[Site]:
    """Where a container by this name is appended to, or given an item."""
    found = []
    for site in _mentioning(evidence, name):
        match site.node:
            case ast.Call(ast.Attribute(holder, "append")) | ast.Assign([ast.Subscript(holder)]):
                if re.search(rf"\b{re.escape(name)}(\[.*\])?$", ast.unparse(holder)):
                    found.append(site)
    return found


def use_in_except_clause(evidence: Evidence, name: str) -> Location | None:
    for unit in reversed(evidence.flow.units):
        handlers = (handler for node in unit.nodes if isinstance(node, ast.Try) for handler in node.handlers)
        for statement in (Site(unit, node) for handler in handlers for node in handler.body):
            if name in syntax.names_in(statement):
                return statement.location
    return None


def outermost_statement_at(evidence: Evidence, location: Location) -> Site | None:
    """The whole function, class or loop that a line of a cell is in."""
    for unit in reversed(evidence.flow.units):
        if unit.cell == location.cell and unit.file is None:
            line = location.line - unit.offset
            if statement := next(
                (node for node in unit.tree.body if node.lineno <= line <= (node.end_lineno or 0)), None
            ):
                return Site(unit, statement)
    return None


def _mentioning(evidence: Evidence, word: str) -> Iterator[Site]:
    return (Site(unit, node) for unit in evidence.flow.units if word in unit.python for node in unit.nodes)


def _attribute_assignments(evidence: Evidence) -> dict[str, list[Site]]:
    found: dict[str, list[Site]] = {}
    for site in _mentioning(evidence, "="):
        targets = site.node.targets if isinstance(site.node, ast.Assign) else []
        for name in {target.attr for target in targets if isinstance(target, ast.Attribute)}:
            found.setdefault(name, []).append(site)
    return found
