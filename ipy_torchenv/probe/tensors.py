"""Reads a tensor's metadata through torch's base class, so that no subclass takes part.

Callers hold `torch_private.no_torch_function()`.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import Parameter

from ipy_torchenv.core.facts import Tensor
from ipy_torchenv.torch_private import TENSOR_BASE, dense_parts, local_part

_UNREADABLE = (RuntimeError, ValueError)  # nested tensors have no shape, some views no `grad_fn`
_NOT_YET_SHAPED = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_NUMEL = TENSOR_BASE.numel
_INSTANCE_DICT = vars(torch.Tensor)["__dict__"]
_DEVICES: dict[torch.device, str] = {}
_DTYPES: dict[torch.dtype, tuple[str, int]] = {}


def read(tensor: torch.Tensor, attribute: str, default: Any = None) -> Any:
    try:
        return getattr(TENSOR_BASE, attribute).__get__(tensor)
    except _UNREADABLE:
        return default


def instance_dict(tensor: torch.Tensor) -> dict[str, Any]:
    """As `vars`, past a subclass's `__getattribute__`. It is the tensor's own, and not a copy."""
    attributes: dict[str, Any] = _INSTANCE_DICT.__get__(tensor)
    return attributes


def shape_of(tensor: torch.Tensor) -> tuple[int, ...] | None:
    sizes = None if issubclass(type(tensor), _NOT_YET_SHAPED) else read(tensor, "shape")
    return tuple(sizes) if sizes is not None and torch.SymInt not in map(type, sizes) else None


def keeps_gradient(tensor: torch.Tensor) -> bool:
    return bool(read(tensor, "is_leaf", False) or read(tensor, "retains_grad", False))


def gradient(tensor: torch.Tensor) -> torch.Tensor | None:
    return read(tensor, "grad") if keeps_gradient(tensor) else None  # any other `.grad` warns


def storages(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The blocks of memory behind it. A sparse tensor has several, a meta tensor none."""
    if read(tensor, "is_meta"):
        return []
    try:
        return [TENSOR_BASE.untyped_storage(part) for part in dense_parts(local_part(tensor))]
    except _UNREADABLE:
        return []


def describe(tensor: torch.Tensor, type_name: str, *, is_busy: bool = False) -> Tensor:
    fact = Tensor(type_name, id(tensor))
    if is_busy:
        fact.is_busy = True
    if type(tensor) is not Parameter or tensor.is_nested:
        return _describe_with_care(tensor, fact)
    # Most are plain parameters, which answer at once and never raise.
    fact.device = _DEVICES.get(device := tensor.device) or _DEVICES.setdefault(device, str(device))
    fact.dtype, itemsize = _DTYPES.get(tensor.dtype) or _name_and_size(tensor.dtype)
    fact.shape = tuple(tensor.shape)
    fact.elements = elements = _NUMEL(tensor)
    fact.nbytes = elements * itemsize
    fact.requires_grad = tensor.requires_grad
    fact.is_parameter = True
    fact.is_leaf = tensor.is_leaf
    fact.has_grad = fact.requires_grad if is_busy else fact.is_leaf and tensor.grad is not None
    return fact


def describe_alike(device: torch.device, dtype: torch.dtype, requires_grad: bool | None, sizes: list[int]) -> Tensor:
    """One fact for tensors with these numbers of elements."""
    fact = Tensor("Tensor")
    fact.device, fact.requires_grad = str(device), bool(requires_grad)
    fact.dtype, itemsize = _DTYPES.get(dtype) or _name_and_size(dtype)
    fact.number, fact.elements = len(sizes), sum(sizes)
    fact.nbytes = fact.elements * itemsize
    return fact


def _describe_with_care(tensor: torch.Tensor, fact: Tensor) -> Tensor:
    fact.device = _DEVICES.get(device := read(tensor, "device")) or _DEVICES.setdefault(device, str(device))
    fact.dtype, itemsize = _DTYPES.get(dtype := read(tensor, "dtype")) or _name_and_size(dtype)
    fact.shape = shape_of(tensor)
    own_shape = fact.shape if (local := local_part(tensor)) is tensor else shape_of(local)
    fact.is_shard = own_shape != fact.shape
    fact.elements = 0 if own_shape is None else math.prod(own_shape)
    fact.nbytes = fact.elements * itemsize
    fact.requires_grad = read(tensor, "requires_grad", False)
    fact.is_parameter = issubclass(type(tensor), Parameter)
    fact.is_leaf, fact.retains_grad = read(tensor, "is_leaf", False), read(tensor, "retains_grad", False)
    if fact.is_leaf or fact.retains_grad:  # any other `.grad` warns
        fact.has_grad = fact.requires_grad if fact.is_busy else read(tensor, "grad") is not None
    return fact


def _name_and_size(dtype: torch.dtype) -> tuple[str, int]:
    return _DTYPES.setdefault(dtype, (str(dtype).removeprefix("torch."), dtype.itemsize))
