"""Copies tensors to another device so that those which shared memory still do."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ipy_torchenv import torch_private
from ipy_torchenv.core.failures import Failure, says


def is_lacking(error: Exception) -> bool:
    """Whether the device has no such op, dtype or layout."""
    return isinstance(error, NotImplementedError) or says(error, Failure.DEVICE_LACKS)


def sharing_memory(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    """Each tensor once, together with those whose memory overlaps its own."""
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        is_plain = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
        storage = is_plain and tensor.numel() and not (tensor.is_conj() or tensor.is_neg())
        by_storage.setdefault((storage and torch_private.storage_of(tensor)) or id(tensor), []).append(tensor)
    for together in by_storage.values():
        if len(together) == 1:
            yield together
            continue
        group: list[Tensor] = []
        reach = 0
        for tensor in sorted(together, key=_span):
            start, end = _span(tensor)
            if group and start >= reach:
                yield group
                group = []
            group.append(tensor)
            reach = max(reach, end)
        yield group


def copies(group: list[Tensor], device: torch.device) -> list[Tensor]:
    with torch.inference_mode(all(tensor.is_inference() for tensor in group)):
        if len(group) == 1:
            return [group[0].data.to(device)]
        # The memory travels in the widest dtype among them, so that every offset stays a whole number of elements.
        carrier = max(group, key=Tensor.element_size).data
        width = carrier.element_size()
        starts, ends = zip(*map(_span, group), strict=True)
        first, last = min(starts) // width, -(-max(ends) // width)
        block = carrier.as_strided((last - first,), (1,), first).to(device)
        views = []
        for tensor, start in zip(group, starts, strict=True):
            typed = block if block.dtype == tensor.dtype else block.view(tensor.dtype)
            offset = (start - first * width) // tensor.element_size()
            views.append(typed.as_strided(tensor.shape, tensor.stride(), offset).detach())
        return views


def _span(tensor: Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to its last."""
    start = int(tensor.storage_offset())
    last = start + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start * tensor.element_size(), (last + 1) * tensor.element_size()
