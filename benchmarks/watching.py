"""What `%torch_watch` and recording cost on a loop of small ops, beside `torch.autograd.detect_anomaly`.

    python benchmarks/watching.py

Each figure is the median, over interleaved rounds, of a whole cell's time relative to that under `%torch_watch off`.
"""

from __future__ import annotations

import statistics
import time

from IPython.core.interactiveshell import InteractiveShell

SETUP = """
%load_ext ipy_torchenv
import torch, warnings
from torch import nn
warnings.simplefilter("ignore")
torch.set_num_threads(1)
model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
x, y, opt = torch.randn(32, 16), torch.randn(32, 1), torch.optim.Adam(model.parameters(), lr=1e-5)

def train(steps):
    for _ in range(steps):
        opt.zero_grad()
        nn.functional.mse_loss(model(x), y).backward()
        opt.step()
"""
# What is measured, the level, the cell, the steps and the rounds.
RUNS = [
    ("on, 5,000 steps", "on", "train({})", 5000, 9),
    ("record, 5,000 steps", "record", "train({})", 5000, 9),
    ("record, the first 3 steps", "record", "train({})", 3, 200),
    ("detect_anomaly, 3 steps", "off", "with torch.autograd.detect_anomaly(): train({})", 3, 200),
]


def timed(shell: InteractiveShell, level: str, cell: str) -> float:
    shell.run_cell(f"%torch_watch -q {level}").raise_error()
    start = time.process_time()
    shell.run_cell(cell).raise_error()
    return time.process_time() - start


def main() -> None:
    shell = InteractiveShell.instance()
    shell.run_cell(SETUP).raise_error()
    timed(shell, "record", "train(10)")
    for title, level, cell, steps, rounds in RUNS:
        ratios = [
            timed(shell, level, cell.format(steps)) / timed(shell, "off", f"train({steps})") for _ in range(rounds)
        ]
        print(f"{title:28} {statistics.median(ratios):.2f}×")


if __name__ == "__main__":
    main()
