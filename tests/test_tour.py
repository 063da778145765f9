"""The notebooks and the inline panel under nbval, with stored outputs compared."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest

from ipy_torchenv import torch_private

pytestmark = pytest.mark.skipif(not torch_private.can_read_saved_tensors(), reason="the tour shows saved tensors")

TOUR = Path(__file__).parent.parent / "notebooks" / "tour.ipynb"


def nbval(notebook):
    command = [sys.executable, "-m", "pytest", "--nbval", "--nbval-current-env", "-p", "no:cacheprovider", notebook]
    variables = os.environ | {"IPY_TORCHENV_DEVICE": "cpu"}  # the stored outputs name the device
    return subprocess.run(command, env=variables, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("notebook", [TOUR, TOUR.with_name("faults.ipynb")], ids=lambda path: path.stem)
def test_a_notebook_gives_its_stored_outputs(notebook):
    cells = [cell for cell in json.loads(notebook.read_text("utf-8"))["cells"] if cell["cell_type"] == "code"]
    # nbval compares nothing in a cell without a number.
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    done = nbval(notebook)
    assert done.returncode == 0, done.stdout
    assert f"{len(cells)} passed" in done.stdout


def test_the_inline_panel_compares_cleanly(tmp_path):
    sources = ["%load_ext ipy_torchenv\nimport torch\nmodel = torch.nn.Linear(2, 1)", "%torch_panel"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbformat.write(nbclient.execute(notebook), tmp_path / "panel.ipynb")
    assert "`model` (Linear)" in notebook.cells[1].outputs[0].data["text/plain"]
    assert "2 passed" in nbval(tmp_path / "panel.ipynb").stdout


def test_a_wrong_stored_finding_fails(tmp_path):
    altered = tmp_path / "tour.ipynb"
    altered.write_text(TOUR.read_text("utf-8").replace("In [3], line 4:  ", "In [3], line 5:  "), "utf-8")
    assert "2 failed" in nbval(altered).stdout
