"""The answer of `%torch_move`."""

from __future__ import annotations

from ipy_torchenv.core.moves import MoveData
from ipy_torchenv.core.wording import count, listing, size
from ipy_torchenv.render import markup

_MOST_NAMES = 8


def lines(move: MoveData) -> list[str]:
    said = [f"nothing to move to {move.device}" if not move.stayed else f"nothing moved to {move.device}"]
    if move.moved:
        tensors, nbytes = sum(each.tensors for each in move.moved), sum(each.nbytes for each in move.moved)
        names = _names([each.name for each in move.moved])
        said = [f"moved to {move.device}: {names} ({count(tensors, 'tensor')}, {size(nbytes)})"]
    groups: dict[tuple[str, str], list[str]] = {}
    for each in move.stayed:
        groups.setdefault((each.device, each.reason), []).append(each.name)
    said += [f"still on {device}: {_names(names)} ({reason})" for (device, reason), names in groups.items()]
    if move.moved and move.default_device:
        said.append(f"new tensors are still made on {move.default_device}; `%torch_device {move.device}` changes that")
    return said + [f"skipped: {reason}" for reason in move.skipped]


def text(move: MoveData) -> str:
    return "\n".join(lines(move))


def html(move: MoveData) -> str:
    tone = "hint" if move.stayed or move.skipped else "ok"
    return markup.page(markup.card(tone, *(markup.line(markup.prose(line)) for line in lines(move))))


def _names(names: list[str]) -> str:
    return listing([markup.named(name) for name in names], _MOST_NAMES)
