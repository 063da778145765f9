"""Gives each object the name by which its user knows it."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Container, Mapping

from ipy_torchenv.core.facts import Module, Thing


def name_variables(variables: Mapping[str, Thing], incidental: Container[str]) -> None:
    """After `for layer in model.layers`, the last layer is still `model.layers[2]`."""
    name_all({name: thing for name, thing in variables.items() if name not in incidental and name[0] != "_"})
    name_all(variables)


def name_all(roots: Mapping[str, Thing], *, local: bool = False) -> None:
    """Names what has no name yet. A module's own tree comes before the containers that also hold its parts."""
    modules: deque[Thing] = deque()
    others: deque[Thing] = deque()

    def give(members: Mapping[str, Thing], prefix: str, parent: Thing | None, later: Container[str]) -> None:
        for step, thing in members.items():
            if not thing.name and step not in later:
                thing.name, thing.parent, thing.local = prefix + step, parent, local
                if thing.members:
                    if isinstance(thing, Module):
                        modules.append(thing)
                    if not isinstance(thing, Module) or thing.plain:
                        others.append(thing)

    give(roots, "", None, ())
    while modules or others:
        in_tree = bool(modules)
        holder = (modules or others).popleft()
        is_primary = holder.parent or re.fullmatch(r"[\w.]+([(\[].*[)\]])?", holder.name)
        later = holder.plain if in_tree and isinstance(holder, Module) else ()
        give(holder.members, holder.name if is_primary else f"({holder.name})", holder, later)
