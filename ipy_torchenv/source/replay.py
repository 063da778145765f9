"""Replays the cells that ran, or the script that is running, into a `Flow`."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Sequence

from ipy_torchenv.core.cells import CellRun
from ipy_torchenv.core.facts import Code
from ipy_torchenv.core.flow import Flow, GradOff, Kind, Stop
from ipy_torchenv.core.units import Unit
from ipy_torchenv.core.wording import listing
from ipy_torchenv.source import calls, expressions
from ipy_torchenv.source.machine import MOST_VALUES_PER_CELL, Machine, Scope, Stopped
from ipy_torchenv.source.parsing import only_looks, parse_cell, parse_file
from ipy_torchenv.source.statements import run_block

THOROUGH_CELLS = 100  # the latest; in earlier ones only definitions, constructors and assignments are followed
THOROUGH_RERUNS = 2  # likewise, of a cell that was run again and again


def failed_cell(cells: Sequence[CellRun], error: BaseException, to_python: Callable[[str], str]) -> CellRun | None:
    """The cell that raised `error`, unless a later one may have changed what caused it."""
    for run in reversed(cells):
        if run.error_id is not None:
            return run if run.error_id == id(error) else None
        unit = parse_cell(run.text, to_python)
        if unit and not only_looks(unit, run.stopped_at):
            break
    return None


def replay_cells(
    cells: Sequence[CellRun],
    to_python: Callable[[str], str],
    failed: CellRun | None = None,
    trail: Sequence[Code] = (),
    *,
    thorough: bool = True,
) -> Flow:
    machine = Machine(to_python, run_block)
    cut_short, runs_left = [], Counter(run.text for run in cells)
    for index, run in enumerate(cells):
        unit = parse_cell(run.text, to_python, run.number)
        if unit is None or run.stopped_at == 0:
            continue
        machine.context = machine.context._replace(run=index)
        runs_left[run.text] -= 1
        machine.thorough = thorough and index >= len(cells) - THOROUGH_CELLS and runs_left[run.text] < THOROUGH_RERUNS
        if run.grad_enabled is not None and run.grad_enabled != (machine.context.off is None):
            machine.switch_grad(None if run.grad_enabled else GradOff("switch", "", None))
        ends = [Code("", unit.python, run.stopped_at)] if run.stopped_at else []
        if run is failed:
            is_traced = any(code.function == "<module>" and unit.holds(code) for code in trail)
            ends = [*trail] if is_traced else [*ends, *trail]
        stop = _run_unit(machine, unit, ends)
        if run is failed:
            machine.flow.failure = stop
        if machine.budget <= 0:
            cut_short.append("a cell" if run.number is None else f"In [{run.number}]")
    if cut_short:
        machine.flow.skipped.append(f"part of the source of {listing(cut_short)}, which is too long or deep to follow")
    return machine.flow


def replay_script(caller: Code) -> Flow:
    """Follows a file up to the line that asks for the check. Inside a function, that function's own lines count."""
    machine = Machine(str, run_block)
    unit = parse_file(caller.file)
    if unit is None or not unit.python:
        machine.flow.skipped.append("the calling code, whose source cannot be read")
        return machine.flow
    functions = [node for node in ast.walk(unit.tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    around = [node for node in functions if node.body[0].lineno <= caller.line <= (node.end_lineno or 0)]
    machine.thorough = not around
    caller = caller._replace(text=unit.python)
    _run_unit(machine, unit, [] if around else [caller])
    if around:
        machine.thorough, machine.may_stop, machine.stop_lines = True, True, [caller]
        unknown = calls.Call(around[-1], [], {}, complete=False)
        try:
            calls.call_value(machine, expressions.function(machine, around[-1]), unknown)
        except Stopped as stopped:
            machine.flow.variables.update(stopped.stop.scopes[0][1])
    return machine.flow


def _run_unit(machine: Machine, unit: Unit, stop_lines: Sequence[Code]) -> Stop | None:
    machine.flow.units.append(unit)
    machine.scope = Scope(unit, machine.flow.variables)
    machine.budget, machine.stop_lines, machine.may_stop = MOST_VALUES_PER_CELL, stop_lines, bool(stop_lines)
    machine.passed_stop, before = None, machine.context.off
    try:
        if unit.tree.body and "__name__" not in machine.flow.variables:
            machine.flow.variables["__name__"] = machine.make(Kind.CONSTANT, unit.tree.body[0], payload="__main__")
        run_block(machine, unit.tree.body)
    except Stopped as stopped:
        return stopped.stop
    except RecursionError:
        machine.budget = 0
    finally:
        if machine.context.off and machine.context.off.how == "cell":
            machine.switch_grad(before)
    return None
