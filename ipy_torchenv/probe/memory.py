"""Memory in use on each device. Initialises none, and may be called from any thread."""

from __future__ import annotations

from typing import NamedTuple

import psutil
import torch


class Usage(NamedTuple):
    device: str
    used: int  # on the CPU the whole process, elsewhere what is allocated to tensors
    total: int | None


def usage(*, with_mps: bool) -> list[Usage]:
    """MPS cannot say whether it has started, so the caller must know that it is in use."""
    found = []
    for kind in ("cuda", "xpu"):
        backend = getattr(torch, kind)
        for index in range(backend.device_count() if backend.is_initialized() else 0):
            total = backend.get_device_properties(index).total_memory
            found.append(Usage(f"{kind}:{index}", backend.memory_allocated(index), total))
    if with_mps:
        found.append(Usage("mps", torch.mps.current_allocated_memory(), torch.mps.recommended_max_memory()))
    return [*found, Usage("cpu", psutil.Process().memory_info().rss, psutil.virtual_memory().total)]
