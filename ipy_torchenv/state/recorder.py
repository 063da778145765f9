"""Feeds an `OpLog` through a torch function mode, which is on only for as long as the log wants ops."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from ipy_torchenv import torch_private
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.core.user_code import is_user_file
from ipy_torchenv.record.ops import OpLog
from ipy_torchenv.state import events, imports, registry
from ipy_torchenv.state.arguments import tensors_in

_ATTRIBUTES = {getattr(torch.Tensor, name).__get__: f".{name}" for name in ("data", "T", "mT")}
_RESULTS = (torch.Tensor, tuple, list, float)
_SET_REQUIRES_GRAD = torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]


class Recorder(TorchFunctionMode):
    def __init__(self, ops: OpLog) -> None:
        super().__init__()
        self._ops = ops
        self._thread: int | None = threading.get_ident()
        self._installed = ExitStack()
        self._listening = self._installed.enter_context(ExitStack())
        self._hidden = ExitStack()

    def start(self) -> None:
        self._ops.begin()
        events.listen("backward", self._before_backward, self._listening)
        events.listen("step", self._before_step, self._listening)
        self._installed.callback(self._hidden.close)
        self._hide()
        self._installed.callback(imports.when_imported("torch._dynamo", self._show_compiler_the_original))
        self._join()

    def stop(self) -> None:
        """May be called again, after an interrupt."""
        self._thread = None  # silences any listener that an interrupt leaves behind
        self._leave()
        self._installed.close()
        self._ops.end()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if is_dynamo_compiling():
            return func(*args, **kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and func not in _ATTRIBUTES:
            return func(*args)
        result = func(*args, **kwargs or {})
        if name == "__set__":
            if func == _SET_REQUIRES_GRAD:
                self._note("requires_grad_", args[:1], {}, args[0])
        elif name != "grad" and (isinstance(result, _RESULTS) or name in ("numpy", "item") or name[-1:] == "_"):
            self._note(_ATTRIBUTES[func] if name == "__get__" else name, args, kwargs or {}, result)
        return result

    @guarded
    def _note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        if not self._ops.wants_ops:
            if sys.getprofile() is None:
                sys.setprofile(self._leave_when_safe)
        elif not (torch_private.is_inside_torch() or torch.compiler.is_compiling()):
            # Some views have no history; such an op goes unrecorded.
            with torch_private.no_torch_function(), contextlib.suppress(RuntimeError):
                self._ops.op(name, tensors_in((*args, *kwargs.values())), kwargs, result)

    @property
    def _is_following(self) -> bool:
        return self._ops.wants_ops and threading.get_ident() == self._thread and not torch_private.is_inside_torch()

    def _before_backward(self, losses: Sequence[Any], accumulates: bool, retains_graph: bool) -> None:
        if losses and self._is_following:
            with torch_private.no_torch_function(), contextlib.suppress(RuntimeError):
                self._ops.backward(losses, accumulates=accumulates)

    def _before_step(self, optimizer: torch.optim.Optimizer, has_closure: bool) -> Callable[[], None] | None:
        if not self._is_following:
            return None
        if has_closure:
            return functools.partial(self._after_closure, optimizer)
        self._leave()  # the update itself shows nothing, and makes most of the calls
        self._count(optimizer)
        return self._after_step

    def _after_closure(self, optimizer: torch.optim.Optimizer) -> None:
        self._count(optimizer)
        self._after_step()

    def _count(self, optimizer: torch.optim.Optimizer) -> None:
        with torch_private.no_torch_function():
            self._ops.step(optimizer)

    def _after_step(self) -> None:
        if self._ops.wants_ops:
            self._join()
        else:
            self._leave()
            self._listening.close()  # the log alone has a quicker way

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

    def _hide(self) -> None:
        registry.patch(torch.overrides, "has_torch_function", self._unseen_by, self._hidden)
        self._hidden.callback(torch_private.script_as(torch.overrides.has_torch_function, "aten::has_torch_function"))

    @guarded
    def _show_compiler_the_original(self) -> None:
        self._hidden.close()
        try:
            torch_private.freeze_compilers_builtins()
        finally:
            self._hide()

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
