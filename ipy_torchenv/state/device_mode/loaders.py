"""A DataLoader's workers cannot use an accelerator, so they are started on copies of what is there."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.copies import Reason
from ipy_torchenv.probe.references import References
from ipy_torchenv.state import rebinding, registry
from ipy_torchenv.state.device_mode import presence, tally
from ipy_torchenv.state.device_mode.calls import mapped


def install(until: ExitStack) -> None:
    registry.patch(torch.utils.data.DataLoader, torch_private.START_LOADER, _with_host_data, until)
    registry.patch(torch_private.WorkersIterator, torch_private.NEXT_INDEX, _with_host_indices, until)


def _with_host_data(start: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(start)
    def call(loader: Any) -> Any:
        __tracebackhide__ = True
        if not loader.num_workers or presence.in_this_thread() is None:
            return start(loader)
        with _data_on_host(loader):
            return start(loader)

    return torch_private.keep_from_compiler(call, with_callees=True)


def _with_host_indices(next_index: Callable[..., Any]) -> Callable[..., Any]:
    """A sampler over a device tensor gives device tensors, which cannot be sent to a worker."""

    @functools.wraps(next_index)
    def call(iterator: Any) -> Any:
        return mapped(next_index(iterator), torch.Tensor.cpu)

    return torch_private.keep_from_compiler(call, with_callees=True)


@contextmanager
def _data_on_host(loader: Any) -> Iterator[None]:
    """Forked or spawned in this block, a worker keeps the copies. The notebook gets its own tensors back."""
    found = References([loader.dataset, loader.collate_fn, loader.worker_init_fn], through_globals=True)
    copies: dict[int, object] = {}
    with ExitStack() as undo:
        with torch_private.no_torch_function():
            for tensor in found.tensors:
                if not (tensor.is_cpu or tensor.is_meta):
                    copy = tensor.detach().cpu().requires_grad_(tensor.requires_grad)
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    copies[id(tensor)] = torch.nn.Parameter(copy, copy.requires_grad) if is_parameter else copy
                    tally.add(Reason.WORKERS, tensor.device, tensor)
            rebinding.replace(found, copies, undo)
        yield
