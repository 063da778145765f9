"""Follows training: the order of its calls in the first steps of a cell, and then a sample of its gradients."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, replace
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.recording import BadStep, Call, Pass, Recording
from ipy_torchenv.probe import frames, values
from ipy_torchenv.record.marks import joined, merged
from ipy_torchenv.record.ops import OpLog, is_in_place

FULL_STEPS = 3
MOST_PASSES = 12
MOST_OPS = 20_000
SAMPLING = 16  # steps between two looks at the gradients

_MAY_CLEAR = ("zero_", "mul_", "fill_", "copy_", "_foreach_", "_amp_")


@dataclass
class _Progress:
    optimizer: weakref.ref[torch.optim.Optimizer]
    steps: int = 0
    last_sound: int = 0


class Log:
    def __init__(self) -> None:
        self._ops = OpLog()
        self._facts = Recording()
        self._progress: dict[int, _Progress] = {}
        self._has_trained = False
        self._ops_left = self._passes_left = 0

    @property
    def wants_ops(self) -> bool:
        return self._ops_left > 0

    def begin_cell(self) -> None:
        self._progress.clear()
        self._has_trained = False
        self._ops_left, self._passes_left = MOST_OPS, MOST_PASSES

    def end_cell(self) -> None:
        self._ops_left = 0
        for progress in self._progress.values():
            if (optimizer := progress.optimizer()) is not None:
                with torch_private.no_torch_function():
                    self._note_spoilt(values.spoilt(_parameters(optimizer), of_values=True), progress)

    def release(self) -> None:
        """Takes its hooks off the graphs that are still alive. The facts stay."""
        self._ops.remove_hooks()
        self._ops.marks.clear()

    def facts(self) -> Recording:
        origin = self._facts.origin or self._ops.backward_origin
        forwards = list(self._ops.forwards.values())
        return replace(self._facts, writes=list(self._ops.writes), forwards=forwards, origin=origin)

    def op(self, name: str, inputs: list[torch.Tensor], kwargs: dict[str, Any], result: Any) -> None:
        # Loading and building count for less, so that they leave room for the steps.
        self._ops_left -= 4 if self._ops.note(name, inputs, kwargs, result) else 1
        if name.startswith(_MAY_CLEAR) and is_in_place(name, kwargs):
            self._add(Call("write", None, None))

    def gradient_set(self, leaf: torch.Tensor, is_cleared: bool) -> None:
        kind, calls = "clear" if is_cleared else "write", self._facts.calls
        if calls and calls[-1].kind == kind and calls[-1].leaves and id(leaf) not in calls[-1].leaves:
            calls[-1] = Call(kind, calls[-1].code, calls[-1].leaves | {id(leaf)})  # the same loop over parameters
        else:
            self._add(Call(kind, frames.user_line(), frozenset([id(leaf)])))

    def backward_begins(self, losses: list[torch.Tensor], *, accumulates: bool) -> None:
        self._begin_training()
        ops, facts, line = self._ops, self._facts, frames.user_line()
        marks = [ops.marks.of(loss) for loss in losses]
        mark, has_graph, is_leaf = merged(marks), losses[0].requires_grad, losses[0].is_leaf
        # Plain numbers carry no mark. If the loss has lost all, and only one line has made any, they came from there.
        is_from_numbers = is_leaf and len({cut.code for cut in ops.exports}) == 1
        cuts = joined([*mark.cuts, *ops.exports * is_from_numbers])
        facts.passes.append(Pass(line, has_graph, is_leaf, mark.reach, cuts))
        facts.misfits += [each for each in mark.misfits if each.code not in {other.code for other in facts.misfits}]
        facts.origin = facts.origin or ops.backward_origin or marks[0].origin
        ops.exports = ()
        ops.forwards = {key: each._replace(trained=True) for key, each in ops.forwards.items()}
        if accumulates:
            self._add(Call("backward", line, mark.reach or None))
        self._passes_left -= 1
        self._ops_left *= self._passes_left > 0

    def step_begins(self, optimizer: torch.optim.Optimizer, *, has_closure: bool) -> None:
        progress = self._progress.get(id(optimizer))
        if progress is None or progress.optimizer() is not optimizer:
            self._begin_training()
            progress = self._progress[id(optimizer)] = _Progress(weakref.ref(optimizer))
        progress.steps += 1
        if self.wants_ops and not has_closure:
            self._add(Call("step", frames.user_line(), frozenset(map(id, _parameters(optimizer))), id(optimizer)))
        if not has_closure:
            self._sample(optimizer, progress)

    def step_ends(self, optimizer: torch.optim.Optimizer, *, has_closure: bool) -> None:
        progress = self._progress.get(id(optimizer))
        if progress and has_closure:
            self._sample(optimizer, progress)
        if progress and progress.steps >= FULL_STEPS:
            self._ops_left = 0

    def _begin_training(self) -> None:
        """What an earlier cell's training showed may have been mended since."""
        if not self._has_trained:
            self._has_trained, self._facts, self._ops.backward_origin = True, Recording(), None

    def _add(self, call: Call) -> None:
        calls = self._facts.calls
        if self._has_trained and not (call.kind == "write" and calls[-1:] == [call]):
            calls.append(call)

    def _sample(self, optimizer: torch.optim.Optimizer, progress: _Progress) -> None:
        facts, is_due = self._facts, progress.steps % SAMPLING == 0
        if not (is_due or self.wants_ops):
            return
        with torch_private.no_torch_function():
            parameters = _parameters(optimizer)
            facts.stepped |= set(map(id, parameters))
            facts.fed |= {id(each) for each in parameters if each.grad is not None}
            # A fused optimizer under a GradScaler is given the overflowed gradients, and skips them itself.
            is_wanted = is_due or facts.origin or self._ops.backward_origin
            if not is_wanted or facts.bad_step or hasattr(optimizer, "found_inf"):
                return
            self._note_spoilt(values.spoilt(parameters), progress)
        if facts.bad_step is None:
            progress.last_sound = progress.steps
            facts.origin = self._ops.backward_origin = None  # it has done no harm

    def _note_spoilt(self, spoilt: list[torch.Tensor], progress: _Progress) -> None:
        facts = self._facts
        if spoilt and facts.bad_step is None:
            facts.origin = facts.origin or self._ops.backward_origin
            # With an origin, the ops of this very step were seen to go wrong.
            earliest = progress.steps if facts.origin else min(progress.last_sound + 1, progress.steps)
            facts.bad_step = BadStep(frozenset(map(id, spoilt)), earliest, progress.steps)


def _parameters(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad and each.is_leaf]
