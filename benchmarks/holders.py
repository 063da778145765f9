"""How `%torch_mem` and `%torch_move` grow when many variables share what they hold. Ten times is linear."""

from __future__ import annotations

import gc
import time

from benchmarks.measuring import run, shell, tell
from ipy_torchenv import torch_private

ROUNDS = 3
SMALL, LARGE = 200, 2_000
SETUP = """
import concurrent.futures, torch
from torch import nn
big = [torch.ones(1) for _ in range(n)]
model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(n)))
"""
# What each of n variables is, with `last` the one before it.
SHAPES = {
    "a list that holds one list of tensors": "[big]",
    "the same, and a variable for each tensor": "[big]; globals()[f't{k}'] = big[k]",
    "one model": "model",
    "a module round one model": "nn.Sequential(model)",
    "a list that holds the one before": "[last, big[k]]",
    "a tuple that holds the one before": "(last, big[k])",
    "a list of the same long rows": "[numbers] * 101",
    "a library's object that holds one list": "concurrent.futures.Future(); last.data = big",
    "a loader with workers, of one list": "torch.utils.data.DataLoader(big, num_workers=1)",
}


def build(shape: str, n: int) -> None:
    run("%reset -f")
    run(f"n = {n}{SETUP}last, numbers = None, [0] * n")
    run(f"for k in range(n):\n    last = {shape}\n    globals()[f'v{{k}}'] = last")


def seconds(magic: str, *lines: str) -> float:
    def once() -> float:
        gc.collect()
        start = time.process_time()
        for line in lines:
            shell().run_line_magic(magic, line)
        return time.process_time() - start

    return min(once() for _ in range(ROUNDS))


run("%load_ext ipy_torchenv")
torch_private.start_lazy_backend()
gc.freeze()  # or else each collection goes over all of torch
for title, shape in SHAPES.items():
    memory, moves = {}, {}
    for n in (SMALL, LARGE):
        build(shape, n)
        memory[n], moves[n] = seconds("torch_mem", "-q"), seconds("torch_move", "-q lazy", "-q cpu")
    tell(f"%torch_mem, ten times as many of {title}", memory[LARGE] / memory[SMALL])
    tell(f"%torch_move, ten times as many of {title}", moves[LARGE] / moves[SMALL])
