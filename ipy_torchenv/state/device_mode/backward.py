"""torch suspends a mode during `backward()`. The user's hooks and custom functions get it back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.copies import Reason
from ipy_torchenv.state import registry
from ipy_torchenv.state.device_mode import presence, tally


def install(until: ExitStack) -> None:
    registry.patch(torch.autograd, torch_private.RUN_BACKWARD, _for_hooks, until)
    registry.patch(torch.autograd.function.BackwardCFunction, "apply", _for_custom_function, until)


def _for_hooks(run_backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run_backward)
    def call(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if (mode := presence.in_this_thread()) is None:
            return run_backward(outputs, gradients, *args, **kwargs)
        gradients = tuple(map(_sent, gradients, (getattr(output, "device", None) for output in outputs)))
        # A mode slows the whole pass, so it is left out as long as nobody has registered a hook.
        has_hooks = torch_private.hooks_registered() > registry.hooks_registered
        return presence.run_with(mode if has_hooks else None, run_backward, outputs, gradients, *args, **kwargs)

    return call


def _for_custom_function(apply: Callable[..., Any]) -> Callable[..., Any]:
    compiled_apply = presence.without_mode(apply)

    @functools.wraps(apply)
    def call(node: Any, *gradients: Any) -> Any:
        __tracebackhide__ = True
        if torch_private.custom_function(node).__module__.startswith("torch._") or not presence.installed:
            return compiled_apply(node, *gradients)
        # An accelerator's backward runs in a thread of torch's, which has no default of its own.
        mode = presence.in_this_thread() or presence.installed[-1]
        results = presence.run_with(mode, apply, node, *gradients)
        return _beside_inputs(node, results) if type(results) is tuple else _beside_inputs(node, (results,))[0]

    return call


def _beside_inputs(node: Any, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """A backward written with NumPy returns CPU tensors."""
    positions = [position for position, needed in enumerate(node.needs_input_grad) if needed]
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    devices = {position: torch_private.edge_device(*edge) for position, edge in zip(positions, edges, strict=False)}
    return tuple(_sent(gradient, devices.get(position)) for position, gradient in enumerate(gradients))


def _sent(gradient: Any, device: torch.device | None) -> Any:
    if device is None or not isinstance(gradient, torch.Tensor) or gradient.is_cpu == (device.type == "cpu"):
        return gradient
    tally.add(Reason.MET, device if gradient.is_cpu else gradient.device, gradient)
    return gradient.to(device)
