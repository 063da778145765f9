"""Which device modes are installed, and how one is put on or taken off torch's stack for a call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ipy_torchenv import torch_private

installed: list[Any] = []  # one for each thread that has the mode


def in_this_thread() -> Any:
    mode = torch_private.default_device_mode()
    return mode if mode in installed else None


def run_with(mode: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if mode is None or torch_private.mode_depth() or torch.compiler.is_compiling():
        return function(*args, **kwargs)
    try:
        torch_private.push_mode(mode)
        return function(*args, **kwargs)
    finally:
        if torch_private.mode_depth():
            torch_private.pop_mode()


def without_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if torch.compiler.is_compiling() or torch_private.mode_depth() != 1:
            return function(*args, **kwargs)
        if (mode := torch_private.mode_at(0)) not in installed:
            return function(*args, **kwargs)
        try:
            torch_private.pop_mode()
            return function(*args, **kwargs)
        finally:
            if not torch_private.mode_depth():
                torch_private.push_mode(mode)

    return torch_private.keep_from_compiler(call)
