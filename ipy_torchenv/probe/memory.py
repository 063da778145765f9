"""Memory in use on each device. Initialises none."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.failures import Failure, says
from ipy_torchenv.core.memory import DeviceMemory

_CONTAINER = Path("/sys/fs/cgroup")


class Usage(NamedTuple):
    device: str
    used: int  # on the CPU the whole process, elsewhere what is allocated to tensors
    total: int | None


def usage(*, with_mps: bool) -> list[Usage]:
    """Quick, and safe in any thread. MPS cannot say whether it has started, so the caller must know."""
    found = [
        Usage(name, backend.memory_allocated(index), backend.get_device_properties(index).total_memory)
        for name, backend, index in started()
        if hasattr(backend, "get_device_properties")
    ]
    if with_mps:
        found.append(Usage("mps", torch.mps.current_allocated_memory(), torch.mps.recommended_max_memory()))
    return [*found, Usage("cpu", psutil.Process().memory_info().rss, psutil.virtual_memory().total)]


def any_on_mps(values: Iterable[Any]) -> bool:
    return torch.backends.mps.is_built() and any(type(each) is torch.Tensor and each.is_mps for each in values)


def started() -> Iterator[tuple[str, Any, int]]:
    """The name, module and index of each accelerator whose backend runs and counts its memory as CUDA does."""
    for kind in ("cuda", "xpu", torch_private.custom_backend_name()):
        backend: Any = getattr(torch, kind, None)
        if hasattr(backend, "memory_allocated") and backend.is_initialized():
            yield from ((f"{kind}:{index}", backend, index) for index in range(backend.device_count()))


def figures(*, with_mps: bool) -> list[DeviceMemory]:
    # Asking a GPU that has not been used how much is free would take hundreds of MiB of it for a context.
    found = [
        _of_accelerator(name, backend, index)
        for name, backend, index in started()
        if backend.memory_reserved(index) or backend.max_memory_allocated(index)
    ]
    if with_mps:
        allocated, reserved = torch.mps.current_allocated_memory(), torch.mps.driver_allocated_memory()
        total = torch.mps.recommended_max_memory()
        found.append(DeviceMemory("mps:0", allocated, reserved, None, max(total - reserved, 0), total))
    return [*found, _of_process()]


def _of_accelerator(name: str, backend: Any, index: int) -> DeviceMemory:
    counted = backend.memory_allocated(index), backend.memory_reserved(index), backend.max_memory_allocated(index)
    try:
        free, total = backend.mem_get_info(index)
    except (RuntimeError, AttributeError) as error:
        return DeviceMemory(
            name, *counted, failure=str(error).partition("\n")[0] if says(error, Failure.DEVICE_FAILED) else ""
        )
    return DeviceMemory(name, *counted, free, total)


def _of_process() -> DeviceMemory:
    process, machine = psutil.Process().memory_info(), psutil.virtual_memory()
    free, total = machine.available, machine.total
    # In a container, the kernel is killed at the container's limit, however much the machine has left.
    with contextlib.suppress(OSError, ValueError, TypeError):
        limit = int((_CONTAINER / "memory.max").read_text())
        anonymous = re.search(r"^anon (\d+)", (_CONTAINER / "memory.stat").read_text(), re.MULTILINE)
        free, total = min(free, max(limit - int(anonymous[1] if anonymous else process.rss), 0)), min(total, limit)
    return DeviceMemory("cpu", process.rss, None, max(_peak(process), process.rss), free, total)


def _peak(process: Any) -> int:
    if sys.platform == "win32":
        return int(process.peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
