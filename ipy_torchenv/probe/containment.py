"""What each of many things holds, in one pass. They may share most of it, so a walk for each would be quadratic."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

from ipy_torchenv.core.facts import Module, Optimizer, Tensor, Thing
from ipy_torchenv.core.walking import breadth_first


def held_by(thing: Thing) -> Iterable[Thing]:
    return thing.parameters if isinstance(thing, Optimizer) else thing.members.values()


def nearest_tensors(roots: Iterable[Thing], is_wanted: Callable[[Tensor], bool]) -> dict[Thing, Tensor]:
    """For each of these things, and those within them, that holds a wanted tensor: the nearest one."""
    things = list(breadth_first(Thing.holding(roots), held_by))
    holders: dict[Thing, list[Thing]] = {}
    for thing in things:
        for member in held_by(thing):
            holders.setdefault(member, []).append(thing)
    nearest: dict[Thing, Tensor] = {thing: thing for thing in things if isinstance(thing, Tensor) and is_wanted(thing)}
    queue = list(nearest)
    for thing in queue:
        for holder in holders.get(thing, ()):
            if holder not in nearest:
                nearest[holder] = nearest[thing]
                queue.append(holder)
    return nearest


def module_sizes(modules: Iterable[Module]) -> dict[Module, int]:
    """The number of modules in each, where a shared one counts wherever it is."""
    sizes: dict[Module, int] = {}
    pending = [(module, False) for module in modules]
    while pending:
        module, are_parts_known = pending.pop()
        if are_parts_known:
            sizes[module] = min(1 + sum(sizes[part] for part in module.children.values()), sys.maxsize)
        elif module not in sizes:
            sizes[module] = 0  # for a part that leads back to it
            pending.append((module, True))
            pending += [(part, False) for part in module.children.values()]
    return sizes
