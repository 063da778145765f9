"""From the text of cells and files to units."""

from __future__ import annotations

import ast
import linecache
import warnings
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

from ipy_torchenv.core.units import Unit, called_name
from ipy_torchenv.core.vocabulary import words

_LOOKING_MAGICS = words(
    "check_graph torch_params torch_mem why_grad torch_watch load_ext reload_ext pinfo pinfo2 who whos tb debug"
    " show_graph show_grads gradcheck"
)
_LOOKING_CALLS = words(
    "print display type len dir repr next list size dim parameters get_ipython check params explain env to_dict"
    " graph grads"
)


def parse_cell(text: str, to_python: Callable[[str], str], number: int | None = None) -> Unit | None:
    typed = text.split("\n")
    blank = len(list(takewhile(lambda line: not line.strip(), typed)))
    try:
        python = to_python(text)
        return Unit(python, _parse(python), typed, blank, number)
    except (SyntaxError, ValueError, RuntimeError, MemoryError):  # it did not run either
        return None


def parse_body(body: str, to_python: Callable[[str], str], outer: Unit, first_line: int, timed: bool) -> Unit | None:
    """The code that a magic was given, which starts at `first_line` of the unit around it."""
    unit = parse_cell(body, to_python, outer.cell)
    return unit and replace(unit, typed=outer.typed, offset=outer.offset + first_line - 1 + unit.offset, timed=timed)


def parse_file(path: str) -> Unit | None:
    linecache.checkcache(path)  # `%autoreload` does not
    python = "".join(linecache.getlines(path))
    try:
        return Unit(python, _parse(python), python.split("\n"), file=_short(path))
    except (SyntaxError, ValueError, RuntimeError, MemoryError):
        return None


def magic_call(node: ast.AST) -> tuple[str, str, str | None] | None:
    """The name, line and body of the magic that IPython turned into this call."""
    match node:
        case ast.Call(ast.Attribute(ast.Call(ast.Name("get_ipython")), "run_line_magic" | "run_cell_magic"), given):
            texts = [word.value for word in given if isinstance(word, ast.Constant) and isinstance(word.value, str)]
            if len(texts) == len(given) >= 2:
                return texts[0], texts[1], texts[2] if len(texts) > 2 else None
    return None


def only_looks(unit: Unit, before: int | None = None) -> bool:
    """Whether the cell leaves the cause of an earlier error as it was, like `x.shape` or `%check_graph`."""
    return all(_looks(statement) for statement in unit.tree.body if before is None or statement.lineno < before)


def _looks(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return True
    calls = [node for node in ast.walk(statement) if isinstance(node, ast.Call)]
    if isinstance(statement, ast.Assign):  # `report = %check_graph -o`
        keeps_result = magic_call(statement.value) or any(called_name(call) in ("check", "params") for call in calls)
        return bool(keeps_result) and all(map(_call_looks, calls))
    return isinstance(statement, ast.Expr | ast.Assert) and all(map(_call_looks, calls))


def _call_looks(call: ast.Call) -> bool:
    if magic := magic_call(call):
        return (magic[0] in _LOOKING_MAGICS and magic[2] is None) or (
            magic[0] in ("torch_env", "torch_device") and not magic[1].strip()
        )
    return called_name(call) in _LOOKING_CALLS


def _parse(python: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user has seen these once
        return ast.parse(python)


def _short(path: str) -> str:
    file = Path(path)
    return str(file.relative_to(Path.cwd())) if file.is_relative_to(Path.cwd()) else path
