"""One call of a torch function, and the tensors among its arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Generator, Tensor
from torch.nn import Parameter

from ipy_torchenv import torch_private
from ipy_torchenv.state.arguments import SEQUENCES, SHORT, tensors_in
from ipy_torchenv.state.device_mode.ops import Slot

ON_HOST, ON_DEVICE, HAS_GENERATOR = 1, 2, 4
MIXED = ON_HOST | ON_DEVICE

_SCALARS = frozenset([int, float, bool, str, slice, type(None)])


def sides(values: Iterable[Any]) -> int:
    """Where the tensors among these are. This runs for most ops."""
    found = 0
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is Parameter:
            found |= ON_HOST if value.is_cpu else ON_DEVICE
        elif kind in _SCALARS:
            continue
        elif issubclass(kind, Tensor):
            found |= ON_HOST if _is_cpu(value) else ON_DEVICE
        elif issubclass(kind, SEQUENCES):
            if len(value) <= SHORT or isinstance(value[0], Tensor):
                found |= sides(value)
        elif kind is Generator:
            found |= HAS_GENERATOR
    return found


def _is_cpu(tensor: Tensor) -> bool:
    with torch_private.no_torch_function():  # a subclass would see this as a call of the user's
        return tensor.is_cpu


def mapped(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, tuple | list):
        return value
    items = [mapped(item, change) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return type(value)(*items) if hasattr(value, "_make") else type(value)(items)


class Call(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        __tracebackhide__ = True
        return self.function(*self.args, **self.kwargs)

    def arguments(self) -> list[tuple[Slot, Any]]:
        return [*enumerate(self.args), *self.kwargs.items()]

    def operands(self) -> list[tuple[Slot, Tensor]]:
        return [(slot, tensor) for slot, value in self.arguments() for tensor in tensors_in([value])]

    def generator(self) -> Generator | None:
        return next((value for _, value in self.arguments() if type(value) is Generator), None)

    def with_tensors(self, change: Callable[[Slot, Tensor], Tensor]) -> Call:
        def changed(slot: Slot, value: Any) -> Any:
            return mapped(value, lambda tensor: change(slot, tensor))

        args = tuple(changed(position, value) for position, value in enumerate(self.args))
        return Call(self.function, args, {name: changed(name, value) for name, value in self.kwargs.items()})
