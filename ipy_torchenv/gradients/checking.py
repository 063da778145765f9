"""Checks a backward with torch's `gradcheck`, and says what is wrong."""

from __future__ import annotations

import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd.gradcheck import GradcheckError

from ipy_torchenv import torch_private
from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.core.failures import Failure, says
from ipy_torchenv.core.gradcheck import Call, GradcheckData, Mismatch
from ipy_torchenv.core.wording import agree, quoted
from ipy_torchenv.gradients import doubles, jacobians, untouched
from ipy_torchenv.gradients.doubles import Problem
from ipy_torchenv.probe.graph import nodes_behind

MOST_SECONDS = 20

_NONDETERMINISM = 1e-9  # a GPU sums in any order
_CALLERS = (
    (doubles.__name__, "function"),
    ("torch.nn.modules.module", "_call_impl"),
    ("torch.autograd.function", "apply"),
)
_TORCHS_WORDS = {
    "not multiplied by grad_output": "backward does not multiply by its incoming gradient",
    "not reentrant": "backward gives different results for the same inputs",
}


def check(call: Call, text: str, *, second_order: bool) -> GradcheckData:
    try:
        return _check(call, text, second_order)
    except RuntimeError as error:
        if not says(error, Failure.NOT_DIFFERENTIABLE):
            raise
        raise TorchEnvError(
            f"{str(error).splitlines()[0]}; call `requires_grad_()` on only the arguments to check"
        ) from None


def _check(call: Call, text: str, second_order: bool) -> GradcheckData:
    with _plain_autograd(), untouched.random_state([]):
        problem, left_out = doubles.problem_of(call)
        outputs = _first_outputs(call, problem)
        names = ["output"] if len(outputs) == 1 else [f"output {place + 1}" for place in range(len(outputs))]
        problem = problem._replace(outputs=names)
        doubles.require_small("outputs", dict(zip(names, outputs, strict=True)))
        overwriting = _overwriting(problem, outputs)
        _require_quick(problem)
        problem = _guarded(problem)
        order, (mismatches, faults, doubts) = 1, _compare(problem, 1)
        if not (mismatches or faults or doubts) and jacobians.is_below_tolerance(problem):
            doubts = ["all derivatives are below torch's tolerance of 1e-5; try inputs at which they are larger"]
        notes = [
            f"Not checked, since {agree(len(left_out), 'it does', 'they do')} not require grad: {quoted(left_out)}"
        ]
        notes *= bool(left_out)
        if second_order and (mismatches or faults or doubts):
            notes.append("The second order is checked once the first passes.")
        elif second_order:
            order, (mismatches, faults, doubts) = 2, _compare_second_order(problem, outputs)
    found = tuple(mismatches), tuple(overwriting), tuple(faults), tuple(doubts)
    return GradcheckData(text, tuple(problem.inputs), order, *found, tuple(notes))


@contextmanager
def _plain_autograd() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad(), torch_private.no_autocast():
        yield


def _first_outputs(call: Call, problem: Problem) -> tuple[torch.Tensor, ...]:
    try:
        outputs = problem.function(*problem.inputs.values())
    except TypeError as error:
        if _is_from_within(error):
            raise
        cause = str(error).partition("\n")[0]
        raise TorchEnvError(f"`{call.name}` cannot be called like this: {cause}") from None
    except RuntimeError as error:
        if not says(error, Failure.FLOAT64):
            raise
        raise TorchEnvError(
            f"`{call.name}` does not run in float64 ({str(error).splitlines()[0]}); "
            "pass the tensors that it uses as arguments, and they are converted too"
        ) from None
    if not outputs:
        raise TorchEnvError(f"`{call.name}` returns no floating-point tensor")
    if narrow := [each.dtype for each in outputs if each.dtype not in (torch.float64, torch.complex128)]:
        raise TorchEnvError(
            f"`{call.name}` returns {narrow[0]} for float64 inputs, which is too coarse for finite differences; "
            "let it keep its input's dtype"
        )
    return outputs


def _is_from_within(error: TypeError) -> bool:
    """Whether the function had begun to run. If its arguments do not fit, the last frame is that of its caller."""
    *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
    module, function = innermost.f_globals.get("__name__"), innermost.f_code.co_name
    return (module, function) not in _CALLERS


def _backward(problem: Problem, outputs: Sequence[torch.Tensor], incoming: Sequence[torch.Tensor], **how: bool) -> Any:
    pairs = [(output, each) for output, each in zip(outputs, incoming, strict=True) if output.requires_grad]
    if not pairs:
        return [None] * len(problem.inputs)
    tracked, given = zip(*pairs, strict=True)
    return torch.autograd.grad(tracked, list(problem.inputs.values()), given, allow_unused=True, **how)


def _incoming(outputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of both signs and beyond ±1, so that a mask or a clamp changes some."""
    generator = torch.Generator("cpu").manual_seed(0)
    drawn = (torch.randn(each.shape, dtype=each.dtype, device="cpu", generator=generator) for each in outputs)
    return [3 * values.to(each.device) for values, each in zip(drawn, outputs, strict=True)]


def _overwriting(problem: Problem, outputs: Sequence[torch.Tensor]) -> list[str]:
    found: dict[str, None] = {}

    def watch(node: Any, hooks: ExitStack) -> None:
        before: list[tuple[torch.Tensor, torch.Tensor]] = []

        def give_copies(given: Sequence[torch.Tensor | None]) -> tuple[torch.Tensor | None, ...]:
            copies = tuple(None if each is None else each.clone() for each in given)
            before[:] = [
                (one, copy) for one, copy in zip(given, copies, strict=True) if one is not None and copy is not None
            ]
            return copies

        def compare(*_: object) -> None:
            # A write through `.data` or NumPy leaves the version alone, and a mask may happen to change nothing.
            if any(torch_private.version_of(copy) or not _same(one, copy) for one, copy in before):
                found[torch_private.custom_function(node).__name__] = None

        hooks.callback(node.register_prehook(give_copies).remove)
        hooks.callback(node.register_hook(compare).remove)

    with ExitStack() as hooks:
        for node in filter(torch_private.custom_function, nodes_behind(outputs)):
            watch(node, hooks)
        _backward(problem, outputs, _incoming(outputs), retain_graph=True)
    return list(found)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.allclose(one.to_dense(), other.to_dense(), rtol=0, atol=0, equal_nan=True)


def _guarded(problem: Problem) -> Problem:
    """Each backward gets a gradient of its own, so that a write into it does not spoil torch's check."""

    def function(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(each * 1 for each in problem.function(*inputs))

    return problem._replace(function=function)


def _require_quick(problem: Problem) -> None:
    start = time.perf_counter()
    outputs = problem.function(*problem.inputs.values())
    middle = time.perf_counter()
    _backward(problem, outputs, list(map(torch.ones_like, outputs)))
    forwards, backwards = (2 * sum(each.numel() for each in group) for group in (problem.inputs.values(), outputs))
    if (seconds := forwards * (middle - start) + backwards * (time.perf_counter() - middle)) > MOST_SECONDS:
        raise TorchEnvError(
            f"{forwards:,} forward and {backwards:,} backward passes would take about {seconds:,.0f} s, "
            f"and {MOST_SECONDS} s is the most; pass smaller inputs"
        )


def _compare(problem: Problem, order: int) -> tuple[list[Mismatch], list[str], list[str]]:
    """The mismatches, the other faults and the doubts."""
    try:
        torch.autograd.gradcheck(problem.function, tuple(problem.inputs.values()), nondet_tol=_NONDETERMINISM)
    except GradcheckError as error:
        said = str(error).strip().split("\n")[0]
    else:
        return [], [], []
    mismatches, doubts = jacobians.compare(problem, order)
    fault = next((words for key, words in _TORCHS_WORDS.items() if key in said), f"torch's gradcheck says: {said}")
    return mismatches, [] if mismatches or doubts else [fault], doubts


def _compare_second_order(
    problem: Problem, outputs: Sequence[torch.Tensor]
) -> tuple[list[Mismatch], list[str], list[str]]:
    """The backward is itself a function, of the inputs and the incoming gradients, and is checked as one."""
    number = len(problem.inputs)

    def backward(*values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        own = problem._replace(inputs=dict(zip(problem.inputs, values, strict=False)))
        found = _backward(own, problem.function(*values[:number]), values[number:], create_graph=True)
        return tuple(
            torch.zeros_like(value) if each is None else each for each, value in zip(found, values, strict=False)
        )

    incoming = {
        f"grad_{name}": each.requires_grad_() for name, each in zip(problem.outputs, _incoming(outputs), strict=True)
    }
    second = Problem(backward, problem.inputs | incoming, [f"{name}.grad" for name in problem.inputs])
    return _compare(second, 2)
