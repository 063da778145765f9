"""torch's global state, as shown to the user."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ipy_torchenv.core.plain_data import as_dict


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    cell: int | None = None
    origin: str = ""  # who last changed it, in words: "In [3]", "before loading"; empty if nobody did


@dataclass(frozen=True, repr=False)
class EnvironmentData:
    settings: tuple[Setting, ...]
    notes: tuple[str, ...] = ()

    def __getitem__(self, key: str) -> str:
        return {setting.key: setting.value for setting in self.settings}[key]

    def to_dict(self) -> dict[str, Any]:
        return as_dict(self)
