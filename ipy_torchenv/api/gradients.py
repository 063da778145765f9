"""Gradients: those that are there, those of a backward pass of our own, and those of the user's next one."""

from __future__ import annotations

import ast
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import TYPE_CHECKING

from ipy_torchenv.api import inspection, namespace
from ipy_torchenv.api.results import Gradients
from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.state import imports, torch_import

if TYPE_CHECKING:
    import torch

    from ipy_torchenv.gradients.capture import Capture
    from ipy_torchenv.gradients.layers import Layer

_IN_GRAD = "as they are in `.grad`"


def grads(*objects: object, of: object = None, **named: object) -> Gradients:
    """The gradients of these models and tensors, or of all models that the caller can see.

    With `of`, it runs a backward pass from that loss, which leaves every `.grad` and the graph as they were, and gives
    the gradients of intermediate tensors too. Without, it reads `.grad`.
    """
    caller = sys._getframe(1)
    loss = {} if of is None else namespace.with_names([of], caller)
    return grads_named(namespace.with_names(objects, caller) | named, loss, caller)


@contextmanager
def capture_grads(*expressions: str) -> Iterator[Callable[[], Gradients]]:
    """Keep gradients during the block's own backward. The expressions are evaluated whenever one begins.

    with capture_grads("hidden") as captured:
        ...
    captured()["hidden"]
    """
    for text in expressions:
        try:
            ast.parse(text, mode="eval")
        except (SyntaxError, ValueError, TypeError):
            raise TorchEnvError('`capture_grads` takes expressions as text, as in `capture_grads("hidden")`') from None
    with capturing(expressions, (), sys._getframe(2).f_globals) as captured:
        yield captured


def grads_named(asked: Mapping[str, object], loss: Mapping[str, object], caller: FrameType | None = None) -> Gradients:
    """`loss` has one entry or none."""
    if not torch_import.is_imported():
        namespace.refuse_all({**asked, **loss})
        return Gradients(_IN_GRAD)
    from ipy_torchenv import torch_private
    from ipy_torchenv.gradients import layers
    from ipy_torchenv.probe import tensors, threads
    from ipy_torchenv.probe.classes import name_of

    if training := threads.training():
        return Gradients(_IN_GRAD, notes=(f"skipped: {training.limit}",))
    found = layers.find(asked, {**namespace.variables(caller), **loss}, namespace.loop_variables())
    for name in found.empty:
        raise TorchEnvError(f"`{name}` ({name_of(type(asked[name]))}) has no parameter, and is no tensor")
    wanted = {name: each for layer in found.layers for name, each in layer.tensors.items()}
    notes = [f"skipped: {limit}" for limit in found.skipped]
    with torch_private.no_torch_function():
        frozen = [name for name, each in wanted.items() if not tensors.read(each, "requires_grad")]
        absent = dict.fromkeys(frozen, "it does not require grad")
        gradients = {name: tensors.gradient(each) for name, each in wanted.items()}
        passing = [name for name, each in wanted.items() if not tensors.keeps_gradient(each)]
    if loss:
        (name,) = loss
        gradients = _from_own_backward(asked, loss, wanted, found.objects, caller)
        absent = dict.fromkeys(wanted, f"`{name}` does not depend on it") | absent
        return _table(f"from `{name}`", found.layers, gradients, absent, notes)
    if passing:
        raise TorchEnvError(
            f"torch keeps no gradient for `{passing[0]}`, which is no leaf; "
            f"add `--of loss`, or {_capture_advice(asked)}"
        )
    if wanted and all(each is None for each in gradients.values()):
        notes.append("No backward has run, or `zero_grad()` has cleared them. `--of loss` or `%%show_grads` gets them.")
        return Gradients(_IN_GRAD, _table("", found.layers, gradients, absent, []).rows, (), tuple(notes), gradients)
    return _table(_IN_GRAD, found.layers, gradients, absent, notes)


@contextmanager
def capturing(
    expressions: Sequence[str], assigned: Container[str], variables: Mapping[str, object]
) -> Iterator[Callable[[], Gradients]]:
    """It may begin before torch is imported."""
    started: list[Capture] = []

    def start() -> None:
        from ipy_torchenv.gradients.capture import Capture

        started.append(Capture(expressions, lambda: namespace.variables(None) or variables))
        started[0].start(until_the_end, assigned)

    with ExitStack() as until_the_end:
        until_the_end.callback(imports.when_imported("torch", guarded(start)))
        yield lambda: _captured(started[0] if started else None)


def _captured(capture: Capture | None) -> Gradients:
    if capture is None or not capture.passes:
        return Gradients("captured", notes=("No `.backward()` ran, so there was nothing to capture.",))
    from ipy_torchenv.probe import threads

    layers = list(capture.layers.values())
    gradients = {name: capture.gradients.get(name) for layer in layers for name in layer.tensors}
    notes = [f"`{text}` was not there when backward began: {reason}" for text, reason in capture.failures.items()]
    if training := threads.training():
        notes.append(f"skipped: {training.limit}")
    origin = "from the backward pass"
    if capture.passes > 1:
        origin = f"each from the last of {capture.passes:,} backward passes that reached it"
    gradients |= dict.fromkeys(capture.failures)
    return _table(origin, layers, gradients, dict.fromkeys(gradients, "no backward reached it"), notes)


def _from_own_backward(
    asked: Mapping[str, object],
    loss: Mapping[str, object],
    wanted: Mapping[str, torch.Tensor],
    objects: Sequence[object],
    caller: FrameType | None,
) -> dict[str, torch.Tensor | None]:
    from ipy_torchenv.gradients import own_backward

    ((name, tensor),) = loss.items()
    try:
        return own_backward.gradients_from(name, tensor, wanted, objects, _capture_advice(asked))
    except own_backward.GraphWasFreed:
        made = inspection.where_made(loss, caller)
        forward = f"the forward pass ({made}: `{made.source}`)" if made else "the forward pass"
        raise TorchEnvError(
            f"a backward has freed the graph of `{name}`; re-run {forward} without its backward, "
            f"or {_capture_advice(asked)}"
        ) from None


def _capture_advice(asked: Mapping[str, object]) -> str:
    return f"re-run the cell that calls backward with `{' '.join(['%%show_grads', ', '.join(asked)]).strip()}` on top"


def _table(
    origin: str,
    layers: Sequence[Layer],
    gradients: dict[str, torch.Tensor | None],
    absent: Mapping[str, str],
    notes: Sequence[str],
) -> Gradients:
    from ipy_torchenv.gradients import table

    return Gradients(origin, *table.rows(layers, gradients, absent), tuple(notes), gradients)
