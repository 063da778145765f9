"""Follows single ops: what they cut, overwrite, squash and make infinite."""

from __future__ import annotations

import contextlib
import sys
from collections import deque
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.recording import Cut, Forward, Misfit, Origin, Write
from ipy_torchenv.probe import frames
from ipy_torchenv.record import nans
from ipy_torchenv.record.marks import BLANK, Mark, Marks, joined, merged

MOST_WRITES = 512
MOST_HOOKS = 512
MOST_LAYERS = 512

_EXPORTS = {"item": "item", "tolist": "tolist", "numpy": "numpy", "__float__": "float", "__array__": "numpy"}
_BY_MODE = vocabulary.words("dropout dropout1d dropout2d dropout3d alpha_dropout batch_norm")
_SAME_VALUES = vocabulary.VIEWS | vocabulary.words("clone contiguous float to")
_SPELLINGS = {
    "__truediv__": "div",
    "__rdiv__": "div",
    "__rtruediv__": "div",
    "__pow__": "pow",
    "__setitem__": "x[...] =",
}


class OpLog:
    def __init__(self) -> None:
        self.marks = Marks()
        self.writes: deque[Write] = deque(maxlen=MOST_WRITES)
        self.exports: tuple[Cut, ...] = ()  # to plain numbers, since the last backward
        self.forwards: dict[int, Forward] = {}
        self.backward_origin: Origin | None = None
        self._hooks: deque[Any] = deque()

    def note(self, op: str, inputs: list[torch.Tensor], kwargs: dict[str, Any], result: Any) -> bool:
        """Returns whether the op had to do with a graph."""
        given = [self.marks.of(tensor) for tensor in (inputs[:1] if op in vocabulary.ONLY_RECEIVER_COUNTS else inputs)]
        mark = BLANK if op in vocabulary.METADATA or not given else merged(given)
        if op in _EXPORTS:
            own = [Cut(frames.user_line(), _EXPORTS[op], mark.reach, False)] * bool(mark.reach)
            self.exports = joined([*self.exports, *own, *mark.cuts])
            return bool(mark.reach)
        if inputs and is_in_place(op, kwargs):
            self._note_write(op, inputs[0])
            result = inputs[0]
        if op in _BY_MODE:
            self._note_forward(op, kwargs)
        if (
            mark.reach
            and (op, kwargs.get("reduction")) != ("nll_loss", "none")
            and (misfit := _misfit(op, inputs, given))
        ):
            mark = mark._replace(misfits=(*mark.misfits, misfit))
        for tensor in result if isinstance(result, tuple | list) else (result,):
            if isinstance(tensor, torch.Tensor) and not (tensor.requires_grad and tensor.is_leaf and op != "tensor"):
                self.marks.put(tensor, self._mark_for(tensor, op, mark, inputs, given))
        return mark != BLANK

    def remove_hooks(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _mark_for(
        self, tensor: torch.Tensor, op: str, mark: Mark, inputs: list[torch.Tensor], given: list[Mark]
    ) -> Mark:
        if tensor.requires_grad and not tensor.is_leaf:
            if op in nans.STEEP:
                self._watch_backward(tensor, _SPELLINGS.get(op, op))
            if op in ("softmax", "sigmoid"):
                mark = mark._replace(squash=(op, frames.user_line()))
            elif op in _SAME_VALUES:
                mark = mark._replace(squash=given[0].squash)
        elif mark.reach:
            is_off = not torch.is_grad_enabled() and op not in vocabulary.DETACHES
            cut = Cut(frames.user_line(), op, mark.reach, is_off)
            mark = Mark(cuts=joined([*mark.cuts, cut]))
        origin = nans.forward_origin(_SPELLINGS.get(op, op) if op != "__setitem__" else op, tensor, inputs, given)
        return mark._replace(origin=origin) if origin else mark

    def _watch_backward(self, tensor: torch.Tensor, op: str) -> None:
        line = frames.user_line()

        def after_node(made: Any, given: Any) -> None:
            if self.backward_origin is None:
                with contextlib.suppress(RuntimeError), torch_private.no_torch_function():  # batched gradients
                    if state := nans.backward_state(made, given):
                        self.backward_origin = Origin(line, op, state, "backward")

        if tensor.grad_fn is not None:
            self._hooks.append(tensor.grad_fn.register_hook(after_node))
        if len(self._hooks) > MOST_HOOKS:
            self._hooks.popleft().remove()

    def _note_write(self, op: str, target: torch.Tensor) -> None:
        elements = torch_private.base_of(target).numel()
        self.writes.append(
            Write(frames.user_line(), _SPELLINGS.get(op, op), elements, torch_private.version_of(target))
        )

    def _note_forward(self, op: str, kwargs: dict[str, Any]) -> None:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_name != "forward":
            frame = frame.f_back
        is_torchs = str(frame.f_globals.get("__name__")).startswith("torch.nn.modules.")
        if is_torchs and len(self.forwards) < MOST_LAYERS:
            layer = id(frame.f_locals["self"])
            training = bool(kwargs.get("training"))
            self.forwards[layer] = Forward(frames.user_line(outermost=True), layer, training, torch.is_grad_enabled())


def is_in_place(op: str, kwargs: dict[str, Any]) -> bool:
    by_name = op[-1] == "_" and op[-2:] != "__" and op not in ("requires_grad_", "detach_", "share_memory_")
    return by_name or op in ("__setitem__", "__iand__", "__ior__") or kwargs.get("inplace") is True


def _misfit(op: str, inputs: list[torch.Tensor], given: list[Mark]) -> Misfit | None:
    if op in vocabulary.ELEMENTWISE_LOSSES and len(inputs) > 1:
        shapes = tuple(inputs[0].shape), tuple(inputs[1].shape)
        return Misfit(frames.user_line(), op, shapes) if vocabulary.is_outer_product(*shapes) else None
    squash = given[0].squash
    if squash and squash[0] in vocabulary.WANTS_SCORES.get(op, ()) and op != squash[0]:
        return Misfit(frames.user_line(), op, (), *squash)
    return None
