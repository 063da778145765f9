"""What `%show_graph` costs, beside torchviz (which needs a system `dot`) and a bare walk of the graph.

    python benchmarks/pictures.py

Each figure is the median, over interleaved rounds, of a ratio of wall times, layout included.
"""

from __future__ import annotations

import runpy
import statistics
import time
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

MODELS = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "models.py"))
ROUNDS = 9


def bare_walk(loss: Any) -> None:
    seen, pending = {loss.grad_fn}, [loss.grad_fn]
    while pending:
        for child, _ in pending.pop().next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main() -> None:
    shell = InteractiveShell.instance()
    variables = shell.user_ns

    def run(cell: str) -> None:
        shell.run_cell(cell, store_history=True).raise_error()

    def draw() -> object:
        with capture_output() as captured:
            shell.run_line_magic("show_graph", "loss")
        return captured.outputs[0].data["image/svg+xml"]

    run(f"%load_ext ipy_torchenv\n{MODELS['IMPORTS']}{MODELS['TRANSFORMER']}")
    model, loss, make_dot = variables["model"], variables["loss"], import_module("torchviz").make_dot

    def torchviz() -> object:
        return make_dot(loss, dict(model.named_parameters())).pipe("svg")

    draw()
    ratio = statistics.median(timed(draw) / timed(torchviz) for _ in range(ROUNDS))
    print(f"12-layer transformer, relative to torchviz      {ratio:.2f}×")

    run("%reset -f\n" + MODELS["IMPORTS"] + MODELS["RNN"].replace("STEPS", "10_000"))
    draw()  # also anchors the graph, without which the bare walk would crash the process later
    rounds = [(timed(draw), timed(lambda: bare_walk(variables["loss"])), timed(torchviz)) for _ in range(ROUNDS)]
    print(f"100,000-op RNN, relative to a bare walk         {statistics.median(a / b for a, b, _ in rounds):.1f}×")
    print(
        f"the same, less torchviz's time for the other    {statistics.median((a - c) / b for a, b, c in rounds):.1f}×"
    )


if __name__ == "__main__":
    main()
