"""What `%torch_device` costs on a loop of small ops, beside `torch.set_default_device`.

    python -m benchmarks.device_mode [DEVICE]

Each figure is the median, over interleaved rounds, of the time relative to the same loop with explicit placement.
Without an accelerator it runs on `lazy`.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

import ipy_torchenv
from ipy_torchenv.state import devices

ROUNDS, STEPS = 150, 10


def training(device: str, update: str) -> Callable[[], None]:
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1)).to(device)
    x, y = torch.randn(32, 16).to(device), torch.randn(32, 1).to(device)
    optimizer = (torch.optim.Adam if update == "Adam" else torch.optim.SGD)(model.parameters(), lr=0.001)

    def run() -> None:
        for _ in range(STEPS):
            nn.functional.mse_loss(model(x), y).backward()
            if update == "by hand":
                with torch.no_grad():
                    for parameter in model.parameters():
                        assert parameter.grad is not None
                        parameter.sub_(0.001 * parameter.grad)
                        parameter.grad = None
            else:
                optimizer.step()
                optimizer.zero_grad()
            if device == "lazy":
                torch._lazy.mark_step()
        next(model.parameters()).cpu()  # waits for the device

    return run


def timed(run: Callable[[], None], setting: AbstractContextManager[object]) -> float:
    with setting:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start


def main() -> None:
    device = sys.argv[1] if len(sys.argv) > 1 else next(iter(devices.accelerators()), "lazy")
    if device == "lazy":
        from torch._lazy import ts_backend

        ts_backend.init()
    torch.set_num_threads(1)
    print(f"torch {torch.__version__} on {device}\nupdate   --plain  %torch_device")
    for update in ("Adam", "SGD", "by hand"):
        run = training(device, update)
        run()
        plain, ours = [], []
        for _ in range(ROUNDS):
            explicit = timed(run, nullcontext())
            plain.append(timed(run, ipy_torchenv.using(device=f"{device} --plain")) / explicit)
            ours.append(timed(run, ipy_torchenv.using(device=device)) / explicit)
        print(f"{update:8} {statistics.median(plain):6.2f}× {statistics.median(ours):13.2f}×")


if __name__ == "__main__":
    main()
