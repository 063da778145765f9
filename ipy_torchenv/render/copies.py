"""The line about the copies that the device mode made in a cell."""

from __future__ import annotations

from collections.abc import Sequence

from ipy_torchenv.core.copies import Copies, Reason
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.wording import shortened, size


def line(made: Sequence[Copies], worst: Copies, location: Location | None) -> str:
    number, nbytes = sum(each.number for each in made), sum(each.nbytes for each in made)
    total = f"{number:,} {'copy' if number == 1 else 'copies'} ({size(nbytes)}) between cpu and {worst.device}"
    share = "" if worst.number == number else f"{worst.number:,} of them ({size(worst.nbytes)}) "
    where = f", {share}at {location} (`{shortened(location.source, 60)}`)" if location else ""
    return f"{total}{where}: {_advice(worst)}"


def _advice(copies: Copies) -> str:
    name, device = copies.subject, copies.device
    match copies.reason:
        case Reason.MET if name.startswith("self."):
            return f"`{name}` is on cpu; make it a buffer, or run `%torch_move {device}`"
        case Reason.MET if name:
            return (
                f'`{name}` is on cpu; write `{name} = {name}.to("{device}")` first, if you can for all the data at once'
            )
        case Reason.MET:
            return f'data is on cpu; add `.to("{device}")` where it is made'
        case Reason.WRITTEN:
            return f'`{name}` updates a tensor that is on cpu, so it ran there; move that with `.to("{device}")`'
        case Reason.NUMBERS:
            return f"lengths are read on cpu; write `{f'{name} = {name}' if name else ''}.cpu()` first"
        case Reason.NUMPY if copies.nbytes <= 8 * copies.number:
            return "NumPy needs cpu memory; for a single number write `.item()`, or `torch.stack` them first"
        case Reason.NUMPY:
            return f"NumPy needs cpu memory; write `{name}.cpu().numpy()` once, and keep the array"
        case Reason.MISSING:
            return f"`{name}` ran on cpu, since {device} lacks it for these operands; give it `.cpu()` tensors"
        case Reason.GENERATOR:
            return (
                f"`{name}` ran where its generator is, which keeps its numbers; if other numbers will do, write "
                f'`torch.Generator("{device}")`'
            )
        case Reason.WORKERS:
            return "a DataLoader's workers need the data on cpu; write `num_workers=0`"
