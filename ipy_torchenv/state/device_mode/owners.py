"""Recognises parameters and buffers, which are never copied to meet other tensors."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ipy_torchenv import torch_private
from ipy_torchenv.probe import frames
from ipy_torchenv.state import registry

# A buffer is a plain tensor, which only its module can tell from data. A weak reference to the tensor itself would
# make `swap_tensors` fail. By id, since a module may be unhashable.
_with_buffers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def watch(until: ExitStack) -> None:
    registry.hook(nn.modules.module.register_module_buffer_registration_hook, _remember, until)
    registry.patch(nn.Module, "__setstate__", _remembering, until)  # unpickled and copied modules register nothing
    until.callback(_with_buffers.clear)
    until.callback(_remember_earlier_modules.cache_clear)


def is_owned(tensor: torch.Tensor) -> bool:
    base = torch_private.base_of(tensor)
    if isinstance(tensor, nn.Parameter) or isinstance(base, nn.Parameter):
        return True
    _remember_earlier_modules()
    return any(
        buffer is tensor or buffer is base for module in list(_with_buffers.values()) for buffer in _buffers(module)
    )


def refuse_if_owned(tensor: torch.Tensor, device: torch.device) -> None:
    __tracebackhide__ = True
    if is_owned(tensor):
        name, model = frames.notebook_name(torch_private.base_of(tensor))
        # The opening words are torch's, for whoever searches for them or catches them.
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but {f'`{name}`' if name else 'part of a model'} is on "
            f"cpu and meets a tensor on {device}. Parameters and buffers are never copied; "
            f"`%torch_move {f'{device} {model}'.strip()}` moves them. (One that is made from "
            "`torch.Tensor(...)` or `from_numpy` starts on cpu: add `.to(device)` where the model is built.)"
        )


def _buffers(module: nn.Module) -> list[Any]:
    tables = torch_private.module_tables(vars(module))
    return list(tables[1].values()) if tables else []


def _remember(module: nn.Module, *_: object) -> None:
    if not torch.compiler.is_dynamo_compiling():
        _with_buffers[id(module)] = module


def _remembering(set_state: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_state)
    def call(module: nn.Module, state: Any) -> None:
        set_state(module, state)
        if _buffers(module):
            _remember(module)

    return call


@functools.cache
def _remember_earlier_modules() -> None:
    """Once, at the first copy."""
    everything = gc.get_objects()
    kinds = {id(kind) for kind in {id(type(each)): type(each) for each in everything}.values() if _is_module(kind)}
    for each in everything:
        if id(type(each)) in kinds and _buffers(each):
            _remember(each)


def _is_module(kind: type) -> bool:
    return type.__subclasscheck__(nn.Module, kind)
