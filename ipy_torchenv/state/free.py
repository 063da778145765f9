"""Hands back the memory that nothing holds any more."""

from __future__ import annotations

import contextlib
import gc

import torch

from ipy_torchenv.probe import memory


def release_cache(*, with_mps: bool = False) -> None:
    gc.collect()
    for backend in {backend for _, backend, _ in memory.started()} | ({torch.mps} if with_mps else set()):
        with contextlib.suppress(RuntimeError):  # after a device-side assert, which `figures` reports
            backend.empty_cache()
