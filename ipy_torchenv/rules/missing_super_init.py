"""The rule `missing-super-init`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_torchenv.core.facts import Code, Module
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence

SUMMARY = "a module's `__init__` does not call `super().__init__()` first"
EXPLANATION = """
`nn.Module.__init__` makes the tables in which a module keeps its layers, parameters and hooks. Until it has run,
assigning a layer raises, and so does calling, printing or moving the module.
"""
BAD = """
class Net(nn.Module):
    def __init__(self):
        self.fc = nn.Linear(4, 1)

model = Net()
"""
GOOD = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)

model = Net()
"""

_SYMPTOM = r"before Module.__init__\(\) call|object has no attribute '(_[a-z_]+|training)'"


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    error = evidence.raised(_SYMPTOM)
    in_error = [frame.variables.get("self") for frame in error.frames] if error else []
    by_class: dict[str, Module] = {}
    for module in evidence.facts.of(Module):
        if not module.initialised and (module in in_error or not module.local):
            by_class.setdefault(module.type_name, module)
    for module in by_class.values():
        running = [
            frame.code
            for frame in (error.user_frames if error else [])
            if frame.code.function == "__init__" and frame.variables.get("self") is module
        ]
        name, location, too_late = _constructor(evidence, module, running[-1:])
        fault = "calls `super().__init__()` too late" if too_late else "does not call `super().__init__()`"
        yield Diagnosis(
            "error",
            [name],
            f"`{name}.__init__` {fault}",
            f"make `super().__init__()` the first line of `{name}.__init__`, then build the model again",
            location,
            "Until that has run, a module cannot hold layers or parameters, and cannot be called.",
            about=module.lineage(),
            causes=[error] if module in in_error else [],
        )


def _constructor(evidence: Evidence, module: Module, running: list[Code]) -> tuple[str, Location | None, bool]:
    """The class at fault, which may be a base class, its `def __init__`, and whether the call comes later in it."""
    code = running[0] if running else module.methods.get("__init__")
    classes = [value for value in evidence.flow.values if value.kind is Kind.CLASS and ".__init__" in value.members]
    starts = [cls for cls in classes if code and _site_of(cls).covers(code)]
    for cls in (each for start in starts[-1:] for each in start.ancestry() if each in classes):
        site = _site_of(cls)
        called = [node for node in ast.walk(site.node) if isinstance(node, ast.Call)]
        lines = [call.lineno for call in called if getattr(call.func, "attr", "") == "__init__"]
        if not lines or (running and site.covers(running[0]) and min(lines) > running[0].line):
            return cls.op, site.location, bool(lines)
    return module.type_name, None, False


def _site_of(cls: Value) -> Site:
    return cls.members[".__init__"].site
