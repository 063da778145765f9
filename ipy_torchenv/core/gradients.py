"""What `%show_grads` reports."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from dataclasses import dataclass, field
from typing import Any, Literal

from ipy_torchenv.core.plain_data import as_dict

Mark = Literal["", "not finite", "missing", "zero", "exploding", "vanishing", "frozen", "unread"]
FAULTS: tuple[Mark, ...] = ("not finite", "missing", "zero", "exploding", "vanishing")


@dataclass(frozen=True)
class GradientRow:
    """One layer, or one tensor. The figures are None if there is no gradient to read."""

    name: str
    mark: Mark = ""
    detail: str = ""
    norm: float | None = None  # of the finite elements
    ratio: float | None = None  # to the norm of the weights, or of the tensor itself
    zeros: float | None = None  # shares of the elements
    nans: float | None = None
    layers: int = 1


@dataclass(frozen=True, repr=False, eq=False)
class GradientsData:
    origin: str  # where the gradients come from
    rows: tuple[GradientRow, ...] = ()
    shown: tuple[GradientRow, ...] = ()  # the same, with layers merged into their parents if there are many
    notes: tuple[str, ...] = ()
    tensors: dict[str, Any] = field(default_factory=dict)  # by name; None where there is no gradient

    def __getitem__(self, key: str | int) -> Any:
        return self.tensors[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tensors.values())

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def keys(self) -> KeysView[str]:
        return self.tensors.keys()

    def to_dict(self) -> dict[str, Any]:
        return {"origin": self.origin, "rows": list(map(as_dict, self.rows)), "notes": list(self.notes)}
