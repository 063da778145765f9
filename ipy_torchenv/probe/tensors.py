"""Reads a tensor's metadata through torch's base class, so that no subclass takes part.

Callers hold `torch_private.no_torch_function()`.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.torch_private import TENSOR_BASE, dense_parts, local_part

_UNREADABLE = (RuntimeError, ValueError)  # nested tensors have no shape, some views no `grad_fn`
_NOT_YET_SHAPED = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)


def read(tensor: torch.Tensor, attribute: str, default: Any = None) -> Any:
    try:
        return getattr(TENSOR_BASE, attribute).__get__(tensor)
    except _UNREADABLE:
        return default


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    sizes = None if issubclass(type(tensor), _NOT_YET_SHAPED) else read(tensor, "shape")
    return tuple(sizes) if sizes is not None and all(type(size) is int for size in sizes) else None


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    keeps_one = read(tensor, "is_leaf", False) or read(tensor, "retains_grad", False)  # any other `.grad` warns
    return read(tensor, "grad") if keeps_one else None


def storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The blocks of memory behind it. A sparse tensor has several, a meta tensor none."""
    if read(tensor, "is_meta"):
        return []
    try:
        return [TENSOR_BASE.untyped_storage(part) for part in dense_parts(local_part(tensor))]
    except _UNREADABLE:
        return []


def describe(tensor: torch.Tensor, type_name: str) -> Tensor:
    shape, dtype = shape_of(tensor), read(tensor, "dtype")
    own_shape = shape if (local := local_part(tensor)) is tensor else shape_of(local)
    elements = 0 if own_shape is None else math.prod(own_shape)
    is_leaf, retains_grad = read(tensor, "is_leaf", False), read(tensor, "retains_grad", False)
    return Tensor(
        type_name,
        device=str(read(tensor, "device")),
        dtype=str(dtype).removeprefix("torch."),
        shape=shape,
        elements=elements,
        nbytes=elements * dtype.itemsize,
        requires_grad=read(tensor, "requires_grad", False),
        is_leaf=is_leaf,
        is_parameter=issubclass(type(tensor), torch.nn.Parameter),
        is_shard=own_shape != shape,
        has_grad=(is_leaf or retains_grad) and read(tensor, "grad") is not None,  # any other `.grad` warns
        retains_grad=retains_grad,
    )
