"""Puts back what a backward pass of ours would otherwise change."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.probe import tensors
from ipy_torchenv.probe.classes import attributes_of


@contextmanager
def random_state(devices: Iterable[torch.device]) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {each for each in devices if each.type != "cpu"}:
            backend = getattr(torch, device.type, None)
            if backend is not None and hasattr(backend, "get_rng_state"):
                restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def attributes(root: torch.nn.Module | None, convert: Callable[[Any], Any]) -> Iterator[None]:
    """A `forward` may cache or count. Meanwhile each module has copies of its attributes, with tensors converted."""
    with ExitStack() as restore:
        for module in root.modules() if root else ():
            own = vars(module)
            plain = [name for name in own.keys() - torch_private.module_bookkeeping() if not name.startswith("_flat_")]
            _, items, rebuild = torch_private.flattened([own[name] for name in plain], plain)
            copies = {name: value.copy() if type(value) is dict else value for name, value in own.items()}
            restore.callback(object.__setattr__, module, "__dict__", own)
            object.__setattr__(
                module, "__dict__", copies | dict(zip(plain, rebuild([*map(convert, items)]), strict=True))
            )
        yield


@contextmanager
def gradients_and_statistics(objects: Sequence[Any]) -> Iterator[None]:
    """`retain_grad()` fills `.grad` in any backward, and a checkpoint runs its batch norms again."""
    with ExitStack() as restore:
        with torch_private.no_torch_function():
            for each in objects:
                if issubclass(type(each), torch.Tensor):
                    _set_gradient_aside(each, restore)
                elif issubclass(type(each), torch.nn.BatchNorm1d.__bases__):
                    _keep_buffers(each, restore)
        yield


def _set_gradient_aside(tensor: torch.Tensor, restore: ExitStack) -> None:
    if tensors.read(tensor, "retains_grad") or (
        tensors.read(tensor, "is_leaf") and tensors.read(tensor, "requires_grad")
    ):
        restore.callback(torch_private.TENSOR_BASE.grad.__set__, tensor, tensors.gradient(tensor))
        torch_private.TENSOR_BASE.grad.__set__(tensor, None)


def _keep_buffers(module: object, restore: ExitStack) -> None:
    own = attributes_of(module)
    tables = torch_private.module_tables(own)
    for buffer in tables[1].values() if tables and own.get("training") else ():
        if type(buffer) is torch.Tensor and not buffer.is_inference():
            restore.callback(buffer.data.copy_, buffer.clone())  # through `.data`, which leaves its version alone
