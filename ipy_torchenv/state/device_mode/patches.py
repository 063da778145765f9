"""What the mode needs of torch besides seeing its calls. In place while any thread has the mode."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.state import registry
from ipy_torchenv.state.device_mode import backward, loaders, owners, presence, pretrained

_patches = ExitStack()


def acquire(mode: Any) -> None:
    if not presence.installed:
        registry.on_unload_once(_remove)
        for install in (owners.watch, backward.install, loaders.install, pretrained.install, _spare_optimizers):
            install(_patches)
    presence.installed.append(mode)


def release(mode: Any) -> None:
    registry.remove(presence.installed, mode)
    if not presence.installed:
        _remove()


def _remove() -> None:
    presence.installed.clear()
    _patches.close()


def _spare_optimizers(until: ExitStack) -> None:
    """torch's optimizers make most of a small model's calls, and need no help with any."""
    registry.patch(torch.optim.Optimizer, "zero_grad", presence.without_mode, until)
    for name in set(torch.optim.__all__) - {"Optimizer"}:
        if module := sys.modules.get(f"torch.optim.{name.lower()}"):
            registry.patch(module, name.lower(), presence.without_mode, until)  # `adam` is the update of `Adam`
            registry.patch(getattr(torch.optim, name), torch_private.GATHER_GROUP, presence.without_mode, until)
