"""Runs the notebooks in `cases/` in a real kernel. torch's own error, or lack of one, is part of each expectation.

A file is named after its rule. In it:

    === title: SEVERITY SUBJECT [raises ERROR] [check ARGUMENTS]     a fault; a title alone is healthy code
    ---          starts a new cell
    -LINE        only in the faulty notebook
    +LINE        only in its repaired twin, which must get no finding
    LINE  #!     the line that the finding must point at; without a mark, it must point at none

`lazy` is the second device: it has real values and needs no hardware.
"""

import re
from pathlib import Path

import pytest

from ipy_torchenv import torch_private

PRELUDE = """
import copy, numpy as np, torch.nn.functional as F, torch._lazy.ts_backend
from torch.utils.data import DataLoader, TensorDataset
if not hasattr(torch._lazy, "started"):
    torch._lazy.started = torch._lazy.ts_backend.init()
torch.manual_seed(0)
x, y, labels = torch.randn(8, 4), torch.randn(8, 1), torch.randint(0, 3, (8,))

def mlp(outputs=1):
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, outputs))

def fit(net, optimizer, inputs=x, targets=y):
    for _ in range(2):
        optimizer.zero_grad()
        error = F.mse_loss(net(inputs), targets)
        error.backward()
        optimizer.step()
"""
HEADER = re.compile(
    r"(?P<title>[^:]+)(: (?P<severity>error|warning|hint) (?P<subject>.+?))?"
    r"( raises (?P<raises>\w+))?( check (?P<arguments>.+))?"
)


def read_cases():
    for path in sorted(Path(__file__).with_name("cases").glob("*.txt")):
        _, *parts = re.split(r"^=== (.*)\n", path.read_text(), flags=re.MULTILINE)
        for header, body in zip(parts[::2], parts[1::2], strict=True):
            case = HEADER.fullmatch(header).groupdict() | {"rule": path.stem, "body": body}
            yield pytest.param(case, id=f"{path.stem}: {case['title']}")


def cells_of(body, left_out):
    cells = [cell.splitlines() for cell in re.split(r"^---\n", body, flags=re.MULTILINE)]
    kept = [[re.sub(r"^[-+]", "", line) for line in cell if not line.startswith(left_out)] for cell in cells]
    return ["\n".join(cell) for cell in kept if cell]


def run(kernel, case, left_out, level="on"):
    """The error that ended the notebook, and the marked line."""
    # IPython's usual traceback takes longer than the rest of a case, and matters only for the frames that it may hold.
    kernel.ok(f"{PRELUDE}%xmode {'Context' if case['rule'] == 'memory-held' else 'Plain'}\n%torch_watch {level}")
    kernel.ok(OTHER_ROUTES, silent=True)
    marked = None
    for cell in cells_of(case["body"], left_out):
        reply = kernel.run(cell)
        for number, line in enumerate(cell.split("\n"), 1):
            if line.endswith("#!"):
                marked = {"cell": reply.number, "line": number, "source": line.strip(), "file": None}
        if reply.errors:
            kind = reply.errors[0]["ename"].replace("NotImplementedError", "RuntimeError")  # its subclass
            return kind, marked, reply.traceback
    return None, marked, ""


CASES = list(read_cases())
FAULTS = [case for case in CASES if case.values[0]["severity"]]


# Gives the findings by each other route, and ends by deleting every variable.
OTHER_ROUTES = """
def _other_routes(arguments):
    magic = get_ipython().run_line_magic
    def findings(arguments):
        return magic("check_graph", f"-o -q {arguments}").to_dict()["findings"]
    routes = {"by model": [], "why_grad": []}
    for name, model in list(globals().items()):
        if isinstance(model, nn.Module) and name[0] != "_" and "_parameters" in vars(model) and not arguments:
            routes["by model"] += findings(name)
            if any(part.requires_grad for part in model.parameters()):
                routes["why_grad"] += magic("why_grad", f"-o -q {name}").to_dict()["findings"]
    magic("torch_watch", "-q off")
    routes["from the source alone"] = findings(arguments)
    return routes
"""
DELETE_ALL = "for _name in get_ipython().run_line_magic('who_ls', ''):\n    del globals()[_name]"


def assert_found(case, report, marked):
    assert [(found["rule"], found["severity"]) for found in report["findings"]] == [(case["rule"], case["severity"])]
    (finding,) = report["findings"]
    assert case["subject"] in [re.sub(r"^Out\[\d+\]", "Out", subject) for subject in finding["subjects"]]
    assert finding["location"] == marked
    assert not [reason for reason in report["skipped"] if "failed" in reason]


def skip_unless_visible(case):
    if "before any backward" in case["title"] and not torch_private.can_read_saved_tensors():
        pytest.skip("this torch hides saved tensors")


@pytest.mark.parametrize("case", FAULTS)
def test_a_fault_is_found_once_by_name_and_line_by_every_route(kernel, case):
    skip_unless_visible(case)
    raised, marked, traceback = run(kernel, case, "+")
    assert raised == case["raises"], traceback
    arguments = case["arguments"] or ""
    report = kernel.report(arguments)
    assert_found(case, report, marked)
    assert (report["unexplained"] is None) == (raised is None or case["severity"] == "error")
    routes = kernel.aside(f"_other_routes({arguments!r})")
    assert all(finding in report["findings"] for finding in routes["by model"] + routes["why_grad"])
    if "updated by hand" not in case["title"]:  # the shape of a sum is known only from the graph
        assert_found(case, report | {"findings": routes["from the source alone"]}, marked)
    if "before any backward" in case["title"]:
        assert "RuntimeError" in kernel.run(f"{arguments}.backward()").traceback


@pytest.mark.parametrize("case", FAULTS)
def test_a_recording_gives_the_same_finding_which_dies_with_its_objects(kernel, case):
    skip_unless_visible(case)
    _, marked, _ = run(kernel, case, "+", "record")
    report = kernel.report(case["arguments"] or "")
    if "has no line" in case["title"]:  # but a recording may find one
        marked = report["findings"][0]["location"]
    assert_found(case, report, marked)
    kernel.ok(DELETE_ALL)
    is_held_elsewhere = case["rule"] == "memory-held" or "pyro" in case["body"]  # by IPython, or in Pyro's store
    assert is_held_elsewhere or kernel.report()["findings"] == []


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("level", ["on", "record"])
def test_sound_code_gets_no_finding(kernel, case, level):
    raised, _, traceback = run(kernel, case, "-", level)
    assert raised is None, traceback
    report = kernel.report(case["arguments"] or "")
    assert report["findings"] == []
    assert not [reason for reason in report["skipped"] if "failed" in reason or "not seen" in reason]
    if level == "on":
        assert not any(kernel.aside(f"_other_routes({case['arguments'] or ''!r})").values())
