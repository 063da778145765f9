"""The torch function mode, which sees every call."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ipy_torchenv import torch_private
from ipy_torchenv.state.arguments import SEQUENCES
from ipy_torchenv.state.device_mode import compiled, patches, placing
from ipy_torchenv.state.device_mode.calls import MIXED, Call, sides
from ipy_torchenv.state.device_mode.special import HANDLERS

_handler_of = HANDLERS.get


class DeviceMode(torch_private.DeviceContext):
    """As a `DeviceContext`, it is the default device to torch, the compiler and other libraries."""

    def __init__(self, device: str | torch.device) -> None:
        super().__init__(device)
        self.process = os.getpid()  # a forked child cannot use an accelerator
        self._entered = 0

    def __enter__(self) -> None:
        self._entered += 1
        if self._entered > 1:  # checkpointing enters it again, after which torch's own would never leave
            torch_private.push_mode(self)
        else:
            patches.acquire(self)
            super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *exception: Any) -> None:
        self._entered -= 1
        if self._entered:
            torch_private.pop_mode()
        else:
            patches.release(self)
            super().__exit__(*exception)  # type: ignore[no-untyped-call]

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return compiled.traced(self.device, func, args, kwargs or {})
        if (handler := _handler_of(func)) is not None:
            return handler(self, func, args, kwargs or {})
        # What follows is `placing.run` for the calls that need nothing, which are nearly all.
        if kwargs:
            if sides((*args, *kwargs.values())) >= MIXED:
                return placing.run(self.device, func, args, kwargs)
        elif (len(args) != 1 or type(args[0]) in SEQUENCES) and sides(args) >= MIXED:
            return placing.run(self.device, func, args, {})
        try:
            return func(*args, **kwargs) if kwargs else func(*args)
        except placing.FAILURES as error:
            if (instead := placing.after_failure(Call(func, args, kwargs or {}), self.device, error)) is None:
                raise
        return instead.run()


torch_private.keep_from_compiler(DeviceMode.__torch_function__, with_callees=True)
