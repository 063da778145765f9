"""The mode as `torch.compile` traces it, in the little Python that it can follow."""

from __future__ import annotations

from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.state.device_mode import ops


def traced(device: torch.device, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if function in torch_private.device_constructors():
        if kwargs.get("device") is None:
            kwargs["device"] = device
    elif len(args) + len(kwargs) > 1 or (args and isinstance(args[0], (tuple, list))):
        tensors = []
        for value in (*args, *kwargs.values()):
            for item in value if isinstance(value, (tuple, list)) else (value,):
                if isinstance(item, torch.Tensor):
                    tensors.append(item)
        on_host = [tensor for tensor in tensors if tensor.device.type == "cpu"]  # `is_cpu` would enter the graph
        if 0 < len(on_host) < len(tensors) and any(tensor.dim() for tensor in on_host):  # noqa: SIM102
            if _needs_copies(function, tensors[0].device.type == "cpu"):
                torch_private.break_graph("CPU data meets a device tensor; move it with `.to(device)` beforehand")
    return function(*args, **kwargs)


@torch_private.constant_to_compiler
def _needs_copies(function: Any, first_is_on_host: bool) -> bool:
    op = ops.describe(function)
    return op is not None and not op.takes_any_mix and not op.on_host and (op.indices is None or first_is_on_host)
