"""The pytest plugin, on notebooks that know nothing of it."""

import subprocess
import sys

import nbclient
import nbformat
from notebook_runs import pytest_on, write

SETUP = "import torch\nfrom torch import nn\nx = torch.ones(4, 2)\nmodel = nn.Linear(2, 1)"
OPTIMIZER = "opt = torch.optim.SGD(model.parameters(), lr=0.1)"
TRAIN = "for _ in range(2):\n    opt.zero_grad()\n    model(x).sum().backward()\n    opt.step()"
HOLDING = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(1, 1)
        self.part = {}
net = Net()
"""
REBUILD = "model = nn.Linear(2, 1)"


def test_the_device_is_set_stays_set_and_leaves_no_trace(tmp_path):
    on_lazy = "assert torch.ones(1).device.type == 'lazy'"
    write(
        tmp_path / "plain.ipynb",
        f"before = set(dir())\nimport torch, numpy as np\n{on_lazy}",
        "assert not [name for name in before if 'torch' in name] and get_ipython().execution_count == 1",
        "for _ in range(60):\n    torch.ones(1) + torch.from_numpy(np.ones(1, 'float32'))",  # no note on the copies
        ("raise SystemExit", "needs-cuda", "needs-mps"),
        ("raise SystemExit", "needs-gpu"),
        f"%load_ext ipy_torchenv\n%reload_ext ipy_torchenv\n{on_lazy}",
        f"%torch_device -q cpu\n%torch_device -q auto\n{on_lazy}",
        "%torch_device nowhere\n# NBVAL_IGNORE_OUTPUT",
    )
    run = pytest_on("--nbval", "--torch-device", "lazy", tmp_path)
    assert list(run.outcomes.values()) == [*["PASSED"] * 3, *["SKIPPED"] * 2, *["PASSED"] * 2, "FAILED"], run.output
    assert "tagged needs-cuda or needs-mps, and the notebook runs on lazy" in run.output
    assert "UsageError: unknown device `nowhere`" in run.output


def test_a_missing_device_fails_every_cell(tmp_path):
    write(tmp_path / "any.ipynb", "pass", ("pass", "needs-cuda"))
    run = pytest_on("--nbval-lax", "--torch-device", "cuda:99", tmp_path)
    assert (run.code, run.failed()) == (1, ["any::Cell 0", "any::Cell 1"])
    assert "--torch-device cuda:99: `cuda:99` is not available" in run.output


def test_a_finding_fails_the_cell_that_shows_it_once(tmp_path):
    write(
        tmp_path / "checked.ipynb",
        *(SETUP, OPTIMIZER, TRAIN),
        *(REBUILD, OPTIMIZER, TRAIN),  # stale between two cells, which is no fault
        *(REBUILD, TRAIN, "pass"),
        (OPTIMIZER, "expect-stale-optimizer"),
        ("pass", "expect-stale-optimiser"),
        (HOLDING.format("[nn.Linear(1, 1)]"), "expect-unregistered-submodule"),
        HOLDING.format("torch.ones(1, requires_grad=True)"),  # ignored
        "with torch.no_grad():\n    loss = model(x).sum()\nloss.backward()",
    )
    (tmp_path / "pytest.ini").write_text("[pytest]\ntorch_check_ignore = unregistered-tensor, zero-grad")
    run = pytest_on("--nbval", "--torch-check", cwd=tmp_path, warm=True)
    assert run.failed() == [f"checked::Cell {number}" for number in (10, 13, 7, 9)], run.output
    for words in [
        "warning[stale-optimizer]: `opt` holds the parameters of an earlier `model`\n  In [5], line 1:",
        "tagged expect-stale-optimizer, and there is no such finding",
        "did you mean `stale-optimizer`?",
        "error[grad-mode-off]",
    ]:
        assert words in run.output
    assert "Cell outputs differ" not in run.output


def test_recording_finds_more_and_xdist_keeps_a_notebook_together(tmp_path):
    hidden = f"{OPTIMIZER}\ndef step():\n    model(x).sum().detach().requires_grad_().backward()\n    opt.step()"
    write(tmp_path / "recorded.ipynb", SETUP, hidden, ("list(map(eval, ['step()']))", "expect-loss-rewrapped"))
    write(tmp_path / "long.ipynb", "total = 0", *(f"total += 1\nassert total == {n}" for n in range(1, 12)))
    run = pytest_on("--nbval-lax", "--torch-check-record", "-p", "xdist", "-n", "2", tmp_path)
    assert (run.code, len(run.outcomes)) == (0, 15), run.output
    unrecorded = pytest_on("--nbval-lax", "--torch-check", tmp_path / "recorded.ipynb", warm=True)
    assert unrecorded.failed() == ["recorded::Cell 2"]


def test_outputs_that_were_stored_on_one_device_compare_on_another(tmp_path):
    sources = [
        f"%load_ext ipy_torchenv\n%torch_device auto\n%torch_device\n{SETUP}",
        "%torch_panel",
        "%torch_env",
        "%torch_move auto",
        "%check_graph model(x).relu().sum()",
        "x[0]",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    notebook.cells[0].source = "%env IPY_TORCHENV_DEVICE cpu\n" + sources[0]
    nbclient.execute(notebook)
    notebook.cells[0].source = sources[0]
    for output in notebook.cells[0].outputs:
        output.text = output.text.replace("env: IPY_TORCHENV_DEVICE=cpu\n", "")
    nbformat.write(notebook, tmp_path / "stored.ipynb")
    run = pytest_on("--nbval", "--torch-device", "lazy", tmp_path, warm=True)
    assert (run.code, len(run.outcomes)) == (0, 6), run.output


def test_bad_options_are_refused(tmp_path):
    assert "add --nbval-lax" in pytest_on("--torch-check", tmp_path).output
    run = pytest_on("--nbval", "--torch-check", "-o", "torch_check_ignore=graph-cat", tmp_path)
    assert (run.code, "did you mean `graph-cut`" in run.output) == (4, True)


def test_without_its_flags_it_does_nothing(tmp_path):
    write(tmp_path / "plain.ipynb", "import sys\nassert not {'torch', 'ipy_torchenv'} & set(sys.modules)")
    (tmp_path / "test_it.py").write_text(
        "import sys\ndef test_it():\n"
        "    ours = sorted(name for name in sys.modules if 'torch' in name.partition('.')[0])\n"
        "    assert ours == ['ipy_torchenv', 'ipy_torchenv.pytest_plugin']"
    )
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "2 passed" in done.stdout, done.stdout
