"""Tells of every optimizer's steps, except those that are being compiled."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ipy_torchenv import torch_private
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.state import registry

Listener = Callable[[Optimizer, bool], object]  # the second says whether the step has a closure


def listen(listener: Listener, until: ExitStack, *, after: bool = False) -> None:
    safe = torch_private.keep_from_compiler(guarded(listener), with_callees=True)

    def hook(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not is_dynamo_compiling():
            safe(optimizer, (args[1] if len(args) > 1 else kwargs.get("closure")) is not None)

    register = register_optimizer_step_post_hook if after else register_optimizer_step_pre_hook
    registry.hook(register, torch_private.keep_from_compiler(hook, with_callees=True), until)
