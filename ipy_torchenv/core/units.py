"""Parsed source, and places in it."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import NamedTuple

from ipy_torchenv.core.facts import Code
from ipy_torchenv.core.findings import Location


@dataclass(eq=False, repr=False)
class Unit:
    """A cell, the body of a magic such as `%%time`, or a file."""

    python: str
    tree: ast.Module
    typed: list[str]  # the lines in the editor
    offset: int = 0  # how many of them come before the first line of `python`
    cell: int | None = None
    file: str | None = None
    timed: bool = False  # `%time` keeps no source for its frames

    def holds(self, code: Code) -> bool:
        return code.file.startswith("<timed") if self.timed else code.text.rstrip() == self.python.rstrip()

    def class_around(self, line: int) -> str | None:
        classes = (node for node in ast.walk(self.tree) if isinstance(node, ast.ClassDef))
        return next((node.name for node in classes if node.lineno <= line <= (node.end_lineno or 0)), None)

    def location(self, line: int) -> Location | None:
        wanted = self.python.split("\n")[line - 1 : line]
        if not wanted:
            return None
        # A magic continued over several lines becomes one, which moves what follows it up.
        later = range(self.offset + line - 1, len(self.typed))
        index = next((index for index in later if wanted[0].strip() in self.typed[index]), later.start)
        if index >= len(self.typed):
            return None
        return Location(self.cell, index + 1, self.typed[index].strip(), self.file)


class Site(NamedTuple):
    unit: Unit
    node: ast.expr | ast.stmt

    @property
    def location(self) -> Location | None:
        return self.unit.location(self.node.lineno)

    @property
    def text(self) -> str:
        """As the user typed it, if that fits on a line."""
        typed = ast.get_source_segment(self.unit.python, self.node)
        return typed if typed and "\n" not in typed else ast.unparse(self.node)

    @property
    def assigned(self) -> str | None:
        """The right-hand side, if this is an assignment."""
        value = self.node.value if isinstance(self.node, ast.Assign | ast.AnnAssign) else None
        return Site(self.unit, value).text if value else None

    def covers(self, code: Code) -> bool:
        node = self.node
        start, end = (node.lineno, node.col_offset), (node.end_lineno or node.lineno, node.end_col_offset or 0)
        inside = start[0] <= code.line <= end[0] if code.column is None else start <= (code.line, code.column) < end
        return inside and self.unit.holds(code)
