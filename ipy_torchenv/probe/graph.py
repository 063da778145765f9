"""One walk over the autograd graphs of all tensors, without recursion."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.facts import Graph, Overwritten, Tensor
from ipy_torchenv.core.walking import breadth_first
from ipy_torchenv.probe import anchors, saved, tensors
from ipy_torchenv.probe.objects import Scanner


class _Below(NamedTuple):
    """What holds for a node together with all that it leads to. Most nodes share one with their child."""

    reach: int = 0
    freed: bool = False
    overwritten: Overwritten | None = None
    hidden: str = ""

    def merged(self, other: _Below) -> _Below:
        both = (
            self.reach | other.reach,
            self.freed or other.freed,
            self.overwritten or other.overwritten,
            self.hidden or other.hidden,
        )
        return self if both == self else other if both == other else _Below(*both)


_PLAIN = _Below()


class GraphWalker:
    def __init__(self, scanner: Scanner) -> None:
        self._scanner = scanner
        self._below: dict[Any, _Below] = {}  # keyed by the nodes themselves: older torch reuses their ids
        self._unanchored: dict[Any, int] = {}  # the longest run from each node down to an anchor
        self._slots: dict[type, tuple[str, ...]] = {}

    def graph_of(self, tensor: torch.Tensor, *, measure: bool = False) -> Graph | None:
        root = tensors.read(tensor, "grad_fn")
        if root is None:
            return None
        if root not in self._below:
            self._walk(root)
        graph = Graph(*self._below[root])
        if measure:
            self._measure(root, graph)
        return graph

    def newly_kept(self, tensor: torch.Tensor) -> Iterator[torch.Tensor]:
        """The leaves and saved tensors in the part of its graph that no earlier tensor has led to."""
        known = len(self._below)
        self.graph_of(tensor)
        for node in list(islice(reversed(self._below), len(self._below) - known)):
            if type(node).__name__ == "AccumulateGrad":
                yield node.variable
            elif torch_private.can_read_saved_tensors():
                yield from saved.held(node, self._slots_of(node))
            if torch_private.custom_function(node):
                yield from (value for value in vars(node).values() if issubclass(type(value), torch.Tensor))

    def _walk(self, root: Any) -> None:
        below = self._below
        path = [(root, _children(root))]
        remaining = [iter(path[0][1])]
        try:
            while path:
                for child in remaining[-1]:
                    if child not in below:
                        path.append((child, _children(child)))
                        remaining.append(iter(path[-1][1]))
                        break
                else:
                    self._finish(*path[-1])
                    path.pop()
                    remaining.pop()
        finally:
            # After an interrupt, the nodes on the way down have been seen and must be made safe too.
            for (parent, _), (child, _) in pairwise(path):
                anchors.anchor(parent, child)

    def _finish(self, node: Any, children: list[Any]) -> None:
        state, run = _PLAIN, 0
        for child in children:
            other = self._below[child]
            state = other if state is _PLAIN or state is other else state.merged(other)
            if (length := self._unanchored[child]) >= anchors.SPACING:
                anchors.anchor(node, child)
            elif length > run:
                run = length
        own = self._own(node, state.freed)
        if own is not _PLAIN:
            state = own.merged(state)
        self._unanchored[node] = run + 1
        self._below[node] = state

    def _own(self, node: Any, known_freed: bool) -> _Below:
        kind = type(node).__name__
        if kind == "AccumulateGrad":
            return _Below(self._scanner.tensor(node.variable).bit)
        if kind == "CopySlices":
            return _Below(hidden="torch does not show what an in-place write to a slice saved")
        if not (slots := self._slots_of(node)):
            return _PLAIN
        if not torch_private.can_read_saved_tensors():
            return _Below(hidden=f"torch {torch.__version__} cannot show saved tensors without running their hooks")
        found = saved.examine(node, slots, known_freed=known_freed)
        if found.overwritten is not None:
            owner = self._by_storage.get((torch_private.storage_of(found.overwritten) or (0, 0))[0])
            return _Below(0, found.freed, Overwritten(kind, tensors.shape_of(found.overwritten), owner))
        return _Below(freed=True) if found.freed else _PLAIN

    def _slots_of(self, node: Any) -> tuple[str, ...]:
        if type(node) not in self._slots:
            self._slots[type(node)] = torch_private.saved_slots(type(node))
        return self._slots[type(node)]

    @cached_property
    def _by_storage(self) -> dict[int, Tensor]:
        """Of several tensors that share memory, a parameter is the one to name."""
        known = [(value, fact) for value, fact in self._scanner.found.values() if isinstance(fact, Tensor)]
        storages = ((torch_private.storage_of(value), fact) for value, fact in reversed(known))
        ordered = sorted(storages, key=lambda pair: pair[1].trainable or pair[1].is_parameter)
        return {storage[0]: fact for storage, fact in ordered if storage}

    def _measure(self, root: Any, graph: Graph) -> None:
        devices: set[str] = set()
        storages: dict[int, int] = {}
        weights: set[int] = set()
        readable = torch_private.can_read_saved_tensors()
        for node in breadth_first(root, _children):
            graph.nodes += 1
            devices.update(torch_private.output_devices(node))
            if type(node).__name__ == "AccumulateGrad":
                weights.add((torch_private.storage_of(node.variable) or (0, 0))[0])
            elif readable:
                for tensor in saved.held(node, self._slots_of(node)):
                    key, nbytes = torch_private.storage_of(tensor) or (0, 0)
                    storages[key] = nbytes
                    readable = readable and bool(key)
        weights.update(key for key, fact in self._by_storage.items() if fact.is_parameter)
        graph.devices = tuple(sorted(devices))
        graph.saved_bytes = sum(nbytes for key, nbytes in storages.items() if key not in weights) if readable else None


def _children(node: Any) -> list[Any]:
    return [child for child, _ in node.next_functions if child is not None]
