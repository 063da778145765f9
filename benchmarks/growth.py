"""How a check grows with the notebook: its time at ten times the size, to its time at the size."""

from __future__ import annotations

import gc
import sys
import tracemalloc
from collections.abc import Callable

from benchmarks.measuring import run, shell, tell, timed

ROUNDS = 3

Cells = Callable[[int], list[str]]


def repeated(cell: str, start: str = "pass") -> Cells:
    return lambda size: [start, *(cell.replace("#", str(number)) for number in range(size))]


def once(cell: str) -> Cells:
    return lambda size: [cell.replace("SIZE", str(size))]


MODELS = "m# = nn.Linear(2, 1); o# = torch.optim.SGD(m#.parameters(), .1)\nl# = m#(x).sum(); l#.backward(); o#.step()"
DROPOUTS = "m# = nn.Sequential(nn.Linear(2, 2), nn.Dropout()); m#(x).sum().backward(); m#.eval(); p# = m#(x).detach()"
LEAF = "w = torch.ones(2, requires_grad=True)"
LEAVES = "loss = sum(torch.ones(1, requires_grad=True) for _ in range(SIZE))"
RESULTS = "globals().update({f'v{k}': torch.ones(1, requires_grad=True) * 2 for k in range(SIZE)})"
NOTEBOOKS: dict[str, tuple[int, Cells]] = {
    "cells with a branch": (150, repeated("a# = x * 2\nif a#.sum() > 0: b# = a# + 1")),
    "cells that double a list": (20, repeated("pool = pool + pool\npool.pop();", "pool = [x]")),
    "cells that append to a list": (300, repeated("hist.append(x * 2); s = torch.stack(hist[-2:])", "hist = []")),
    "cells that build on the last": (150, repeated("h = h.tanh() * w; kept# = h.detach()", f"{LEAF}; h = w")),
    "cells that update by hand": (
        100,
        repeated("loss = (w * x).sum(); loss.backward()\nw = (w - .1 * w.grad).detach().requires_grad_()", LEAF),
    ),
    "models with optimizers": (80, repeated(MODELS)),
    "models with dropout": (80, repeated(DROPOUTS)),
    "leaves": (10_000, once(LEAVES)),
    "variables with graphs": (10_000, once(RESULTS)),
}


def check() -> None:
    shell().run_line_magic("check_graph", "-q")


def build(cells: list[str]) -> None:
    run("%reset -f")
    del shell().history_manager.input_hist_raw[1:]
    run("%reload_ext ipy_torchenv\nimport torch\nfrom torch import nn\nx = torch.ones(2)")
    for cell in cells:
        run(cell)
    gc.collect()


def seconds(cells: list[str]) -> float:
    build(cells)
    return min(timed(check) for _ in range(ROUNDS))


if __name__ == "__main__":
    for title, (size, cells) in NOTEBOOKS.items():
        if not sys.argv[1:] or title in sys.argv[1:]:
            tell(f"{10 * size:,} {title}, to {size:,}", seconds(cells(10 * size)) / seconds(cells(size)))
    build(once(LEAVES)(100_000))
    tracemalloc.start()
    check()
    tell("memory of a check of 100,000 leaves, at its peak", tracemalloc.get_traced_memory()[1] / 1e6, " MB")
