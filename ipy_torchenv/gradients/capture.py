"""Keeps the gradients of named tensors while the user's own backward runs."""

from __future__ import annotations

import ast
import functools
import sys
import threading
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.core.user_code import is_user_file
from ipy_torchenv.gradients import layers
from ipy_torchenv.gradients.layers import Layer
from ipy_torchenv.probe import frames
from ipy_torchenv.state import events, registry


class Capture:
    """Each expression is evaluated when a backward begins. Each layer keeps the last gradient that reached it."""

    def __init__(self, expressions: Sequence[str], variables: Callable[[], Mapping[str, object]]) -> None:
        self.passes = 0
        self.layers: dict[str, Layer] = {}
        self.gradients: dict[str, torch.Tensor | None] = {}
        self.failures = dict.fromkeys(expressions, "")  # of those that have never given a tensor
        self._code = {text: compile(f"({text})", "<magic argument>", "eval") for text in expressions}
        self._variables = variables
        self._everything: list[Layer] = []
        self._returned: dict[str, object] = {}
        self._has_arrived = False
        self._thread = threading.get_ident()

    def start(self, until: ExitStack, assigned: Container[str]) -> None:
        """A name that is not among those `assigned` in the block may be local to a `forward`, and gone too soon."""
        events.listen("backward", self._before_backward, until)
        names = {each.id for text in self._code for each in ast.walk(ast.parse(text)) if isinstance(each, ast.Name)}
        known = {name for name, value in self._variables().items() if issubclass(type(value), torch.nn.Module)}
        if (local := {name for name in names - known if name not in assigned}) and sys.gettrace() is None:
            tracer = _on_return(local, self._returned)
            until.callback(lambda: sys.settrace(None) if sys.gettrace() is tracer else None)
            sys.settrace(tracer)
        until.callback(self._returned.clear)

    def _before_backward(self, losses: object, accumulates: bool, retains_graph: bool) -> Callable[[], None] | None:
        if not accumulates or threading.get_ident() != self._thread or torch_private.is_inside_torch():
            return None
        hooks = ExitStack()
        hooks.callback(self._after_backward)
        self._has_arrived = False
        self._listen(hooks)
        return hooks.close

    @guarded
    def _listen(self, until: ExitStack) -> None:
        self.passes += 1
        with torch_private.no_torch_function():
            for layer in self._wanted():
                # Detached, so that no graph lives longer. A parameter has none, and stays itself.
                held = {name: each if each.is_leaf else each.detach() for name, each in layer.tensors.items()}
                self.layers.setdefault(layer.name, Layer(layer.path, held))
                for name, tensor in layer.tensors.items():
                    if tensor.requires_grad:
                        keep = functools.partial(self._keep, Layer(layer.path, held), name)
                        registry.hook(tensor.register_hook, keep, until)

    def _wanted(self) -> list[Layer]:
        scope = ChainMap(frames.users_locals(), self._returned, dict(self._variables()))
        if not self._code:
            self._everything = self._everything or layers.find({}, scope).layers
            return self._everything
        asked, variables = {}, dict(scope)
        for text, code in self._code.items():
            try:
                asked[text] = eval(code, variables)
            except Exception as error:  # it may exist by a later backward
                self._fail(text, f"{type(error).__name__}: {error}")
        found = layers.find(asked, {}) if asked else layers.Found([], [], [], [])
        for text, value in asked.items():
            if text in found.empty:
                self._fail(text, f"it was a {type(value).__name__}, with no tensor")
            else:
                self.failures.pop(text, None)
        return found.layers

    def _fail(self, text: str, reason: str) -> None:
        if text in self.failures:
            self.failures[text] = reason

    def _keep(self, layer: Layer, name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            self._has_arrived = True
            self.layers[layer.name] = layer
            self.gradients[name] = gradient.detach().clone()  # clipping and accumulation write into it

    def _after_backward(self) -> None:
        self._returned.clear()
        if not self._has_arrived:  # the models have been built again
            self._everything = []


def _on_return(names: set[str], kept: dict[str, object]) -> Callable[[FrameType, str, Any], Any]:
    """A trace function that keeps these local variables of the user's functions as they return."""

    def in_function(frame: FrameType, event: str, _: object) -> Any:
        if event == "return" and torch.is_grad_enabled():
            kept.update({name: value for name, value in frame.f_locals.items() if name in names})
        return in_function

    def on_call(frame: FrameType, event: str, _: object) -> Any:
        code = frame.f_code
        if names.isdisjoint(code.co_varnames + code.co_cellvars) or not is_user_file(code.co_filename):
            return None
        frame.f_trace_lines = False
        return in_function

    torch_private.keep_from_compiler(in_function, with_callees=True)
    return torch_private.keep_from_compiler(on_call, with_callees=True)
