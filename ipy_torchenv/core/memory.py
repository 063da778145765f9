"""Memory and its holders, as shown to the user. Sizes are in bytes; None means that the device does not say."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipy_torchenv.core.plain_data import as_dict

TRACEBACK = "the last traceback"


@dataclass(frozen=True)
class DeviceMemory:
    device: str
    allocated: int | None = None  # to tensors; on the CPU, all of the process that is in RAM
    reserved: int | None = None  # with torch's cache
    peak: int | None = None
    free: int | None = None
    total: int | None = None
    failure: str = ""  # why the device is unusable until a restart


@dataclass(frozen=True)
class Holder:
    name: str
    kind: str  # "variable", "gradients", "optimizer state", "optimized parameters", "graph", "output", "traceback"
    device: str
    nbytes: int
    also: tuple[str, ...] = ()  # others that hold most of the same memory


@dataclass(frozen=True)
class Freed:
    device: str
    nbytes: int
    cache: int = 0  # handed back to the driver


@dataclass(frozen=True, repr=False)
class MemoryData:
    devices: tuple[DeviceMemory, ...]
    holders: tuple[Holder, ...] = ()  # largest first
    idle: tuple[str, ...] = ()  # accelerators that this process has not used
    dropped: tuple[str, ...] = ()
    freed: tuple[Freed, ...] | None = None  # None unless asked to free
    skipped: tuple[str, ...] = ()

    def __getitem__(self, device: str) -> DeviceMemory:
        return {each.device: each for each in self.devices}[device]

    def unexplained(self, device: str) -> int | None:
        allocated = self[device].allocated
        held = sum(holder.nbytes for holder in self.holders if holder.device == device)
        return None if allocated is None else max(allocated - held, 0)

    def to_dict(self) -> dict[str, Any]:
        data = as_dict(self)
        for device in data["devices"]:
            device["unexplained"] = self.unexplained(device["device"])
        return data
