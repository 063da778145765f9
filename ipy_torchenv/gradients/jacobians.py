"""Finds where a backward differs from finite differences, once torch has said that it does."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from ipy_torchenv.core.gradcheck import Mismatch
from ipy_torchenv.gradients.doubles import Problem

STEP, COARSE_STEP = 1e-6, 1e-3
ABSOLUTE, RELATIVE = 1e-5, 1e-3  # torch's own tolerances


def compare(problem: Problem, order: int) -> tuple[list[Mismatch], list[str]]:
    """The worst mismatch of each input, and the inputs for which finite differences cannot be trusted."""
    outputs = problem.function(*problem.inputs.values())
    base = _flat(outputs).detach()
    mismatches, doubts = [], []
    for place, ((name, tensor), backward) in enumerate(zip(problem.inputs.items(), _by_backward(problem), strict=True)):
        above, below = _shifted(problem, place, STEP), _shifted(problem, place, -STEP)
        numerical, right, left = (above - below) / (2 * STEP), (above - base) / STEP, (base - below) / STEP
        is_off = ~_close(backward, numerical)
        if not is_off.any():
            continue
        coarse, coarser = (_central(problem, place, step) for step in (COARSE_STEP, 2 * COARSE_STEP))
        # Small steps drown in rounding, and large ones cross a kink, so the large count only where they agree.
        is_rounded = _roughly(coarse, coarser) & ~_close(coarse, numerical)
        rounding = 100 * torch.finfo(base.dtype).eps * base.abs() / torch.where(is_rounded, COARSE_STEP, STEP)
        numerical = torch.where(is_rounded, coarse, numerical)
        is_noise = (is_rounded & _roughly(backward, coarse)) | ((backward - numerical).abs() < rounding)
        is_jump = numerical.abs() > 100 * (coarse.abs() + 1)
        is_regular = (is_rounded | _roughly(right, left)) & ~is_jump & numerical.isfinite().all(1, keepdim=True)
        is_sure = is_off & is_regular & ~is_noise
        if not is_sure.any():
            doubts.append(_doubt(name, tensor, is_off & ~is_noise))
            continue
        distance = (backward - numerical).abs().nan_to_num(torch.inf).where(is_sure, 0)
        row, column = divmod(int(distance.argmax()), distance.shape[1])
        output, output_element = _locate(zip(problem.outputs, outputs, strict=True), column)
        mismatches.append(
            Mismatch(
                *(order, name, _locate([(name, tensor)], row)[1], output, output_element),
                *(float(backward[row, column]), float(numerical[row, column]), int(is_sure.sum())),
                int((is_sure | (backward != 0) | (numerical.abs() > ABSOLUTE)).sum()),
                _pattern(backward, numerical, is_sure),
            )
        )
    return mismatches, doubts


def _real(tensor: torch.Tensor) -> torch.Tensor:
    dense = tensor.to_dense().resolve_conj()
    return torch.view_as_real(dense) if dense.is_complex() else dense


def _flat(tensors: Iterable[torch.Tensor]) -> torch.Tensor:
    return torch.cat([_real(each).reshape(-1).cpu() for each in tensors])


def _by_backward(problem: Problem) -> list[torch.Tensor]:
    """For each input a matrix, with a row for each of its elements and a column for each of the outputs'."""
    inputs = list(problem.inputs.values())
    flat = _flat(problem.function(*inputs))
    matrices = [flat.new_zeros(_real(each).numel(), len(flat)) for each in inputs]
    for column in range(len(flat) if flat.requires_grad else 0):
        found = torch.autograd.grad(flat[column], inputs, retain_graph=True, allow_unused=True)
        for matrix, gradient in zip(matrices, found, strict=True):
            if gradient is not None:
                matrix[:, column] = _flat([gradient]).detach()
    return matrices


def _shifted(problem: Problem, place: int, step: float) -> torch.Tensor:
    """The outputs, with each element of one input moved in turn."""
    inputs = [each.detach().clone().requires_grad_() for each in problem.inputs.values()]
    elements, rows = _real(inputs[place].data).view(-1), []
    for element, value in enumerate(elements.tolist()):
        elements[element] = value + step
        rows.append(_flat(problem.function(*inputs)).detach())
        elements[element] = value
    return torch.stack(rows)


def _central(problem: Problem, place: int, step: float) -> torch.Tensor:
    return (_shifted(problem, place, step) - _shifted(problem, place, -step)) / (2 * step)


def is_below_tolerance(problem: Problem) -> bool:
    """Whether the function changes, but so little that any backward would pass."""
    inputs = list(problem.inputs.values())
    moved = [each + COARSE_STEP * torch.linspace(1, 2, each.numel()).to(each).view_as(each) for each in inputs]
    change = (_flat(problem.function(*moved)) - _flat(problem.function(*inputs))).detach().abs()
    return bool(change.numel()) and 1e-14 < float(change.max()) < COARSE_STEP * ABSOLUTE


def _roughly(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.isclose(found, expected, rtol=10 * RELATIVE, atol=100 * ABSOLUTE)


def _close(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return torch.isclose(found, expected, rtol=RELATIVE, atol=ABSOLUTE)


def _locate(tensors: Iterable[tuple[str, torch.Tensor]], position: int) -> tuple[str, tuple[int, ...]]:
    for name, tensor in tensors:
        if position < (numbers := _real(tensor).numel()):
            flat = torch.tensor(position // (1 + tensor.is_complex()), device="cpu")
            return name, tuple(map(int, torch.unravel_index(flat, tensor.shape))) if tensor.dim() else ()
        position -= numbers
    raise IndexError(position)


def _doubt(name: str, tensor: torch.Tensor, unexplained: torch.Tensor) -> str:
    if not unexplained.any():
        return f"by `{name}`, rounding hides small steps, as with very large values or with float32 inside the function"
    element = _locate([(name, tensor)], int(unexplained.any(1).nonzero()[0]))[1]
    where = f"{name}{list(element) if element else ''}"
    return f"the function has a kink, a jump or a pole at `{where}`; try inputs away from that point"


def _pattern(backward: torch.Tensor, numerical: torch.Tensor, is_wrong: torch.Tensor) -> str:
    if not backward.any():
        return "backward gives no gradient for it, or only zeros"
    if not backward[is_wrong].isfinite().all():
        return "backward gives a value that is not finite"
    if not numerical.abs().gt(ABSOLUTE).any():
        return "the function is flat here (for a straight-through estimator, that is as meant)"
    factor = float((backward[is_wrong] / numerical[is_wrong]).median())
    if not factor or not _close(backward[is_wrong], factor * numerical[is_wrong]).all():
        return ""
    return "each has the wrong sign" if abs(factor + 1) < RELATIVE else f"each is {factor:.4g} times what it should be"
