"""What the benchmarks share."""

from __future__ import annotations

import gc
import importlib
import runpy
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

MODELS = runpy.run_path(str(Path(__file__).parent.parent / "tests" / "models.py"))

Work = Callable[[], object]


def shell() -> Any:
    return InteractiveShell.instance(config=Config({"HistoryManager": {"hist_file": ":memory:"}}))


def run(cell: str) -> None:
    shell().run_cell(cell, store_history=True).raise_error()


def timed(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def ratio(work: Work, baseline: Work, rounds: int) -> float:
    """After one round of warming up. A full collection of torch's objects would else land in whichever is unlucky."""
    work(), baseline()
    gc.collect()
    return statistics.median(timed(work) / timed(baseline) for _ in range(rounds))


def bare_walk(loss: Any) -> int:
    seen, pending = {loss.grad_fn}, [loss.grad_fn]
    while pending:
        for child, _ in pending.pop().next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)
    return len(seen)


def peer(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        print(f"  ({name} is not installed)")
        return None


def tell(what: str, figure: float, unit: str = "×") -> None:
    print(f"  {what:78} {figure:8.2f}{unit}", flush=True)
