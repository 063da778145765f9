"""Every private attribute of torch that this package reads, each behind a feature test.

`tests/test_torch_private.py` fails when torch drops one.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

RAW_PREFIX = "_raw_saved_"

TENSOR_BASE: Any = getattr(torch._C, "TensorBase", torch.Tensor)


def no_torch_function() -> AbstractContextManager[Any]:
    """Keeps subclasses' `__torch_function__` and any mode out of attribute reads."""
    guard: AbstractContextManager[Any] = getattr(torch._C, "DisableTorchFunction", contextlib.nullcontext)()
    return guard


def function_modes() -> list[Any]:
    return list(getattr(torch.overrides, "_get_current_function_mode_stack", list)())


def device_modes() -> list[Any]:
    """The modes that redirect factories, innermost last. `torch.get_default_device` would initialise CUDA."""
    modes = function_modes()
    if not modes:
        return []
    from torch.utils._device import DeviceContext

    return [mode for mode in modes if isinstance(mode, DeviceContext)]


def default_device_mode() -> Any:
    """The mode that `torch.set_default_device` installed in this thread, or None."""
    return getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", None)


def default_tensor_type_device() -> str:
    """The device type chosen through the legacy `torch.set_default_tensor_type`."""
    return str(getattr(torch._C, "_get_default_device", lambda: "cpu")())


def xpu_is_built() -> bool:
    return bool(getattr(torch._C, "_has_xpu", False))


def custom_backend_name() -> str:
    return str(getattr(torch._C, "_get_privateuse1_backend_name", lambda: "privateuseone")())


def storage_of(tensor: torch.Tensor) -> tuple[int, int] | None:
    """The identity and size of a tensor's storage. `data_ptr` would not do: it is 0 on meta."""
    try:
        storage = TENSOR_BASE.untyped_storage(tensor)
        return storage._cdata, storage.nbytes()
    except (RuntimeError, ValueError, AttributeError):  # sparse, mkldnn and lazy tensors have none
        return None


def module_tables(attributes: dict[str, Any]) -> tuple[Any, Any, Any] | None:
    """A module's parameters, buffers and children from its `__dict__`, or None before `Module.__init__`."""
    if (traced := attributes.get("_actual_script_module")) is not None:
        attributes = vars(traced)
    tables = attributes.get("_parameters"), attributes.get("_buffers"), attributes.get("_modules")
    return None if any(table is None for table in tables) else tables


@functools.cache
def module_bookkeeping() -> frozenset[str]:
    """The attributes that `Module.__init__` gives every module."""
    return frozenset([*vars(torch.nn.Module()), "_actual_script_module"])


@functools.cache
def can_read_saved_tensors() -> bool:
    """Whether a saved tensor shows its hooks. Without that, reading one may run the user's unpack hook."""
    saved = getattr(getattr(torch._C, "_autograd", None), "SavedTensor", None)
    return hasattr(saved, "data") and hasattr(saved, "unpack_hook")


def saved_slots(node_type: type) -> tuple[str, ...]:
    return tuple(name.removeprefix(RAW_PREFIX) for name in dir(node_type) if name.startswith(RAW_PREFIX))


def raw_saved(node: Any, slot: str) -> Iterator[tuple[Any, bool]]:
    """Each value in a slot and whether a hook packed it. Runs no hook; raises for a freed list."""
    raw = getattr(node, RAW_PREFIX + slot)
    for saved in raw if type(raw) is tuple else (raw,):
        if saved is not None:
            yield saved.data, saved.unpack_hook is not None


def unpack_saved(node: Any, slot: str) -> None:
    """Raises what backward would raise for this slot. Only for slots without hooks."""
    function = custom_function(node)
    if function is None:
        getattr(node, "_saved_" + slot)
    elif not getattr(function, "clear_saved_tensors_on_access", False):
        node.saved_tensors  # noqa: B018


def custom_function(node: Any) -> Any:
    """The `torch.autograd.Function` behind a node, or None for a built-in op."""
    return getattr(type(node), "_forward_cls", None)


def output_devices(node: Any) -> list[str]:
    try:
        return [str(metadata.device) for metadata in node._input_metadata]
    except (AttributeError, RuntimeError):  # older torch has none for a custom function
        return []
