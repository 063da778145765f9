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

    def give(thing: Thing, name: str, parent: Thing | None) -> None:
        if not thing.name:
            thing.name, thing.parent, thing.local = name, parent, local
            others.append(thing)
            if isinstance(thing, Module):
                modules.append(thing)

    for name, thing in roots.items():
        give(thing, name, None)
    while modules or others:
        in_tree = bool(modules)
        holder = (modules or others).popleft()
        prefix = (
            holder.name if holder.parent or re.fullmatch(r"[\w.]+([(\[].*[)\]])?", holder.name) else f"({holder.name})"
        )
        for step, member in holder.members.items():
            if not (in_tree and isinstance(holder, Module) and step in holder.plain):
                give(member, prefix + step, holder)
