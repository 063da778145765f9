"""Follows single ops, as the function mode tells of them: what each was made from, and where."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.seen import Recording, SeenForward, SeenLoss, SeenOp, SeenOrigin, SeenWrite, Shape, Stack
from ipy_torchenv.core.walking import breadth_first
from ipy_torchenv.probe import anchors, optimizers, values
from ipy_torchenv.record import nans
from ipy_torchenv.record.marks import Mark, Marks
from ipy_torchenv.record.run_log import RunLog

FULL_STEPS = 3
MOST_PASSES = 12
MOST_OPS = 20_000
MOST_WRITES = MOST_HOOKS = MOST_LAYERS = 512

_EXPORTS = vocabulary.TO_PYTHON | {"float()"}
_BY_MODE = vocabulary.words("dropout dropout1d dropout2d dropout3d alpha_dropout batch_norm")
_AS_LAYERS = _BY_MODE | {"softmax", "sigmoid"}
_REVERSED = {"__rsub__": "sub", "rsub": "sub", "__rdiv__": "div", "__rtruediv__": "div", "__rpow__": "pow"}
_SPELLINGS = _REVERSED | {"__truediv__": "div", "__float__": "float()", "__array__": "numpy", "__floordiv__": "floor"}


class OpLog:
    """Its marks outlast a cell, since the next one may use that one's tensors."""

    def __init__(self, log: RunLog) -> None:
        self._log = log
        self._marks = Marks()
        self._hooks: deque[Any] = deque()
        self._cell = _Cell()
        self._ops_left = 0

    @property
    def wants_ops(self) -> bool:
        return self._ops_left > 0

    def begin(self) -> None:
        if self._log.recording is None:
            self._cell = _Cell()
            self._log.recording = self._cell.facts
        self._cell.steps.clear()
        self._cell.passes, self._ops_left = 0, MOST_OPS

    def end(self) -> None:
        self._ops_left = 0
        # A loss that is NaN may have had no backward.
        spoilt = [mark.origin for mark in self._marks if mark.op and mark.op.has_graph and mark.op.shape == ()]
        self._cell.origin = self._cell.origin or next(filter(None, reversed(spoilt)), None)

    def release(self) -> None:
        """Takes its hooks off the graphs that are still alive. The facts stay in the run log."""
        while self._hooks:
            self._hooks.pop().remove()
        self._marks.clear()

    def op(self, function: str, inputs: list[torch.Tensor], kwargs: dict[str, Any], result: Any) -> None:
        name = _SPELLINGS.get(function) or function.removeprefix("__").removesuffix("__")
        is_in_place = bool(inputs) and _is_in_place(function, kwargs)
        operands = self._operands(name, inputs[::-1] if function in _REVERSED else inputs)
        is_followed = any(operand.has_graph or operand.inputs for operand in operands)
        # Loading and building count for less, so that they leave room for the steps.
        self._ops_left -= 4 if is_followed else 1
        if name in _EXPORTS:
            if is_followed:
                self._cell.exports.append(self._op(name, operands, None, kwargs))
            return
        if is_in_place:
            result = inputs[0]
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor):
                self._note_result(name, operands if is_followed else (), tensor, inputs, kwargs, is_in_place)

    def backward(self, losses: Sequence[Any], *, accumulates: bool) -> None:
        cell, loss = self._cell, losses[0]
        cell.passes += 1
        if cell.passes >= MOST_PASSES:
            self._ops_left = 0
        cell.forwards = {layer: forward._replace(was_trained_on=True) for layer, forward in cell.forwards.items()}
        exports, cell.exports = cell.exports, deque(maxlen=cell.exports.maxlen)
        if len(losses) > 1 or not isinstance(loss, torch.Tensor) or (loss.requires_grad and not accumulates):
            return
        op = self._op_of(loss)
        # Plain numbers carry no mark. If the loss has lost all, and only one line has made any, they came from there.
        if loss.is_leaf and len({export.stack.lines[:1] for export in exports if export.stack}) == 1:
            op = replace(op, inputs=(*op.inputs, *exports))
        stack = self._log.cell.stacks.now()
        cell.losses[stack] = SeenLoss(stack, op)
        cell.origin = cell.origin or self._marks.of(loss).origin
        cell.is_loss_finite = nans.is_finite(loss)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        cell = self._cell
        cell.steps[id(optimizer)] = cell.steps.get(id(optimizer), 0) + 1
        if cell.origin and not cell.is_origin_harmful and "found_inf" not in torch_private.attributes_of(optimizer):
            held = optimizers.parameters_of(optimizer)
            cell.is_origin_harmful = not cell.is_loss_finite or bool(values.spoilt(held))
        if not cell.is_origin_harmful:
            cell.origin = None
        if cell.steps[id(optimizer)] >= FULL_STEPS:
            self._ops_left = 0

    def _operands(self, name: str, inputs: list[torch.Tensor]) -> tuple[SeenOp, ...]:
        if name in vocabulary.METADATA:
            return ()
        return tuple(map(self._op_of, inputs[:1] if name in vocabulary.ONLY_RECEIVER_COUNTS else inputs))

    def _op_of(self, tensor: torch.Tensor) -> SeenOp:
        """What made it, corrected for what has happened to it out of the mode's sight."""
        op, has_graph = self._marks.of(tensor).op, tensor.requires_grad
        if op and op.has_graph == has_graph:
            return op
        if not has_graph:
            return SeenOp("", (), _shape(tensor), has_graph=False)
        if tensor.is_leaf:
            return SeenOp("leaf", (op,) if op else (), _shape(tensor), leaf=self._log.numbers.of(tensor))
        if op:  # a custom Function has given it a graph again
            behind = breadth_first(op, lambda each: () if each.has_graph else each.inputs)
            return SeenOp("apply", tuple(each for each in behind if each.has_graph), _shape(tensor), stack=op.stack)
        return SeenOp("", (), _shape(tensor))

    def _op(
        self, name: str, operands: tuple[SeenOp, ...], result: torch.Tensor | None, kwargs: dict[str, Any]
    ) -> SeenOp:
        has_graph = result is not None and result.requires_grad
        return SeenOp(
            name,
            operands,
            None if result is None else _shape(result),
            has_graph,
            self._log.cell.stacks.now(),
            torch.is_grad_enabled(),
            leaf=self._log.numbers.of(result) if result is not None and has_graph and result.is_leaf else 0,
            layer=_running_layer() if name in _AS_LAYERS else 0,
            is_unreduced=kwargs.get("reduction") == "none",
        )

    def _note_result(
        self,
        name: str,
        operands: tuple[SeenOp, ...],
        result: torch.Tensor,
        inputs: list[torch.Tensor],
        kwargs: dict[str, Any],
        is_in_place: bool,
    ) -> None:
        is_weight = result.requires_grad and result.is_leaf
        is_new_leaf = is_weight and name in ("tensor", "requires_grad_") and not isinstance(result, torch.nn.Parameter)
        is_spoilt = not is_weight and nans.is_worth_a_look(name, result)
        if not (operands or is_in_place or is_spoilt or is_new_leaf or name in _BY_MODE):
            return
        op = self._op(name, operands, result, kwargs)
        if is_in_place:
            written = torch_private.base_of(result).numel(), torch_private.version_of(result)
            self._cell.writes.append(SeenWrite(replace(op, inputs=()), *written))
        if name in _BY_MODE and op.layer and len(self._cell.forwards) < MOST_LAYERS:
            self._cell.forwards[op.layer] = SeenForward(replace(op, inputs=()), bool(kwargs.get("training")))
        if is_weight and not (is_new_leaf and (operands or name == "tensor")):
            return
        if name in nans.STEEP and op.has_graph:
            self._watch_backward(result, op)
        origin = None
        if is_spoilt:
            inherited = (self._marks.of(tensor).origin for tensor in inputs)
            origin = next(filter(None, inherited), None) or nans.forward_origin(op, result, inputs)
        self._marks.put(result, Mark(op if operands or is_new_leaf else None, origin))

    def _watch_backward(self, result: torch.Tensor, op: SeenOp) -> None:
        def after_node(made: Any, given: Any) -> None:
            if self._cell.origin is None:
                with contextlib.suppress(RuntimeError), torch_private.no_torch_function():  # batched gradients
                    if state := nans.backward_state(made, given):
                        self._cell.origin = SeenOrigin(op, state, "backward")

        if (node := result.grad_fn) is not None:
            anchors.anchor_inputs(node)
            self._hooks.append(node.register_hook(after_node))
        if len(self._hooks) > MOST_HOOKS:
            self._hooks.popleft().remove()


class _Cell:
    def __init__(self) -> None:
        self.losses: dict[Stack, SeenLoss] = {}  # the last from each place
        self.writes: deque[SeenWrite] = deque(maxlen=MOST_WRITES)
        self.forwards: dict[int, SeenForward] = {}  # the last of each layer
        self.exports: deque[SeenOp] = deque(maxlen=64)  # to plain numbers, since the last backward
        self.origin: SeenOrigin | None = None
        self.is_origin_harmful = False
        self.is_loss_finite = True
        self.steps: dict[int, int] = {}
        self.passes = 0

    def facts(self) -> Recording:
        return Recording([*self.losses.values()], [*self.writes], [*self.forwards.values()], self.origin)


def _is_in_place(function: str, kwargs: dict[str, Any]) -> bool:
    if function in ("__setitem__", "__iand__", "__ior__") or kwargs.get("inplace") is True:
        return True
    is_marked = function.endswith("_") and not function.endswith("__")
    return is_marked and function not in ("requires_grad_", "detach_", "share_memory_")


def _shape(tensor: torch.Tensor) -> Shape | None:
    return None if tensor.is_nested else tuple(tensor.shape)


def _running_layer() -> int:
    """The id of the innermost layer, if it is one of torch's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "forward":
        frame = frame.f_back
    is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.nn.modules.")
    return id(frame.f_locals["self"]) if is_torchs else 0
