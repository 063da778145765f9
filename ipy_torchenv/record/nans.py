"""Finds the first op that makes a value that is not finite."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.seen import SeenOp, SeenOrigin
from ipy_torchenv.probe import values

# The ops whose backward can make something infinite out of a finite gradient.
STEEP = vocabulary.SINGULAR | vocabulary.words(
    "pow true_divide norm linalg_norm linalg_vector_norm vector_norm"
    " var std_mean atan2 acosh hypot cdist pairwise_distance logsumexp logit xlogy kl_div erfinv angle prod"
    " linalg_svd linalg_eigh linalg_eig svd linalg_det linalg_inv inverse linalg_cholesky"
)
_UNSET = vocabulary.words("empty empty_like empty_strided new_empty resize_ set_ new")
_MASKING = vocabulary.words("masked_fill masked_fill_ full full_like new_full fill_ where tensor setitem")
_BAD = ("nan", "inf")


def is_finite(tensor: torch.Tensor) -> bool:
    """True also for what cannot be read. A sum is quickest, but may overflow by itself."""
    return not values.can_read(tensor) or math.isfinite(tensor.detach().sum()) or values.state_of(tensor) not in _BAD


def is_worth_a_look(op: str, result: torch.Tensor) -> bool:
    return op not in _UNSET and result.layout == torch.strided and not is_finite(result)


def forward_origin(op: SeenOp, result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> SeenOrigin | None:
    """For a result that is not finite, and has not inherited that from a recorded op."""
    state = values.state_of(result)
    given = {values.state_of(tensor): tensor for tensor in inputs if tensor is not result}
    if "nan" in given:  # NaN weights are a consequence, and have their cause in an earlier step
        return None if given["nan"].requires_grad else SeenOrigin(op, "nan", "data")
    is_meant = state == "inf" and (op.name in _MASKING or "inf" in given or not inputs)
    return None if is_meant else SeenOrigin(op, state, "forward")


def backward_state(made: Iterable[torch.Tensor | None], given: Iterable[torch.Tensor | None]) -> str:
    """`nan` or `inf` if a node has made that out of a finite gradient."""
    bad = [each for each in made if each is not None and not is_finite(each)]
    if not bad or not all(is_finite(each) for each in given if each is not None):
        return ""
    return values.state_of(bad[0])
