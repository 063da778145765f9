"""Counts the copies that the mode makes, by the user's line that caused them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipy_torchenv import torch_private
from ipy_torchenv.core.copies import Copies, Reason, pending
from ipy_torchenv.probe import frames

if TYPE_CHECKING:
    import torch


def add(
    reason: Reason, device: torch.device, copied: torch.Tensor, *, about: torch.Tensor | None = None, op: str = ""
) -> None:
    """`about` is the tensor that the user would have to move to save the copy."""
    frame = frames.innermost_of_user()
    key = reason, op, frame and (frame.f_code.co_filename, frame.f_lineno)
    if key not in pending:
        name, code = frames.first_named(about, frame)
        if not name and about is not None:  # a slice of the data
            name, code = frames.first_named(torch_private.base_of(about), frame)
        pending[key] = Copies(reason, str(device), code, op or name)
    pending[key].number += 1
    pending[key].nbytes += copied.numel() * copied.element_size()
