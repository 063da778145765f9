"""Feeds a `Log` through a torch function mode, which is on only for as long as the log wants ops."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ipy_torchenv import torch_private
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.core.user_code import is_user_file
from ipy_torchenv.record.log import Log
from ipy_torchenv.state import registry, step_hooks
from ipy_torchenv.state.arguments import tensors_in

_ATTRIBUTES = {getattr(torch.Tensor, name).__get__: f".{name}" for name in ("data", "T", "mT")}
_RESULTS = (torch.Tensor, tuple, list, float)
_SET_GRAD = torch.Tensor.grad.__set__  # type: ignore[union-attr]


class Recorder(TorchFunctionMode):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self._log = log
        self._thread = threading.get_ident()
        self._installed = ExitStack()

    def start(self) -> None:
        self._log.begin_cell()
        step_hooks.listen(self._before_step, self._installed)
        step_hooks.listen(self._after_step, self._installed, after=True)
        registry.patch(torch.overrides, "has_torch_function", self._unseen_by, self._installed)
        self._installed.callback(
            torch_private.script_as(torch.overrides.has_torch_function, "aten::has_torch_function")
        )
        self._installed.callback(self._leave)
        self._join()

    def stop(self) -> None:
        self._installed.close()
        self._log.end_cell()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and func not in _ATTRIBUTES:
            return func(*args)
        if name in ("backward", "grad"):  # before it runs, since it may raise
            self._note(func, name, args, kwargs or {}, None)
            return func(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if isinstance(result, _RESULTS) or name in ("numpy", "item") or name[-1:] == "_":
            self._note(func, _ATTRIBUTES[func] if name == "__get__" else name, args, kwargs or {}, result)
        return result

    @guarded
    def _note(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        log = self._log
        if not log.wants_ops:
            if sys.getprofile() is None:
                sys.setprofile(self._leave_when_safe)
        elif name == "__set__":
            if func == _SET_GRAD:
                log.gradient_set(args[0], args[1] is None)
        elif not (torch_private.is_inside_torch() or torch.compiler.is_compiling()):
            # Nested tensors have no shape and some views no history; such an op goes unrecorded.
            with torch_private.no_torch_function(), contextlib.suppress(RuntimeError):
                if name not in ("backward", "grad"):
                    log.op(name, tensors_in((*args, *kwargs.values())), kwargs, result)
                elif losses := tensors_in(args[:1]):
                    log.backward_begins(losses, accumulates=name == "backward")

    def _before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if threading.get_ident() == self._thread and not torch_private.is_inside_torch():
            if self._log.wants_ops and not has_closure:
                self._leave()  # the update itself shows nothing, and makes most of the calls
            self._log.step_begins(optimizer, has_closure=has_closure)

    def _after_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> None:
        if threading.get_ident() == self._thread and not torch_private.is_inside_torch():
            wanted = self._log.wants_ops
            self._log.step_ends(optimizer, has_closure=has_closure)
            if wanted:
                self._join() if self._log.wants_ops else self._leave()

    def _join(self) -> None:
        """Below every mode but the default device, so that no `with` block takes it off in place of its own."""
        modes = torch_private.function_modes()
        if self not in modes and not torch_private.is_inside_torch():
            below = int(torch_private.default_device_mode() in modes[:1])
            torch_private.set_function_modes([*modes[:below], self, *modes[below:]])

    def _leave(self) -> None:
        if sys.getprofile() == self._leave_when_safe:
            sys.setprofile(None)
        if self in (modes := torch_private.function_modes()):
            torch_private.set_function_modes([mode for mode in modes if mode is not self])

    def _leave_when_safe(self, frame: FrameType, event: str, _: object) -> None:
        """A mode cannot remove itself from within an op. This waits for the next call or return in the user's code."""
        if is_user_file(frame.f_code.co_filename) and self in torch_private.function_modes():
            self._leave()

    def _unseen_by(self, has_torch_function: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """The Transformer layers ask this, and under any mode leave their fast path, which gives other numbers."""
        ours = self

        @functools.wraps(has_torch_function)
        def call(arguments: Any) -> bool:
            if is_dynamo_compiling() or torch_private.function_modes() != [ours]:
                return has_torch_function(arguments)
            try:
                torch_private.pop_mode()
                return has_torch_function(arguments)
            finally:
                torch_private.set_function_modes([ours])

        return torch_private.keep_from_compiler(call)


torch_private.keep_from_compiler(Recorder.__torch_function__, with_callees=True)
