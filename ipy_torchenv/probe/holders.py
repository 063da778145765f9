"""Who holds each block of tensor memory. A block that several hold is counted once, for the nearest to hand."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.core.errors import TooMuchToDoUnasked
from ipy_torchenv.core.facts import Module, Optimizer, Tensor, Thing
from ipy_torchenv.core.garbage import without_collections
from ipy_torchenv.core.memory import TRACEBACK, Holder
from ipy_torchenv.core.walking import breadth_first
from ipy_torchenv.probe import pyro_store, tensors
from ipy_torchenv.probe.classes import attributes_of
from ipy_torchenv.probe.containment import module_sizes, nearest_tensors
from ipy_torchenv.probe.error import kept_errors, left_by
from ipy_torchenv.probe.graph import GraphWalker
from ipy_torchenv.probe.naming import name_all, name_variables
from ipy_torchenv.probe.objects import EVERYTHING, Scanner
from ipy_torchenv.probe.references import References
from ipy_torchenv.probe.unasked import UnaskedScanner

MOST_NAMES = 8  # that are followed to one object; a table shows four

_KINDS = ("variable", "gradients", "optimizer state", "optimized parameters", "graph", "output", "traceback")


class Claim(NamedTuple):
    name: str
    kind: str


class Block(NamedTuple):
    device: str
    nbytes: int
    watch: Any  # has `expired()`, and keeps nothing alive
    claims: dict[Claim, None]


class Holdings(NamedTuple):
    blocks: list[Block]
    holders: list[Holder]
    outputs: list[str]  # the cached outputs that hold any tensor
    skipped: list[str]


def holdings(
    variables: Mapping[str, object],
    incidental: Container[str],
    outputs: Mapping[str, object],
    errors: Iterable[BaseException],
    *,
    unasked: bool = False,
) -> Holdings:
    scanner = UnaskedScanner() if unasked else Scanner(EVERYTHING)
    with torch_private.no_torch_function(), without_collections():
        roots = scanner.scan({name: _receiver(value) for name, value in variables.items()} | kept_errors(variables))
        name_variables(roots, incidental)
        sizes = module_sizes(root for root in roots.values() if isinstance(root, Module))
        roots = dict(sorted(roots.items(), key=lambda item: (item[0] in incidental, _remoteness(item[1], sizes))))
        roots |= scanner.scan({"Pyro's parameter store": list(pyro_store.parameters().values())})
        cached = scanner.scan({name: _receiver(value) for name, value in outputs.items()})
        failed = scanner.scan({TRACEBACK: [value for error in errors for value in left_by(error)]})
        name_all(roots | cached | failed)
        if not scanner.can_walk_graphs():
            raise TooMuchToDoUnasked
        books = _Books(scanner)
        for kind, group in (("", roots), ("output", cached), ("traceback", failed)):
            for name, root in group.items():
                books.enter(name, root, kind)
    holding = nearest_tensors(cached.values(), lambda _: True)
    with_tensors = [name for name, root in cached.items() if root in holding]
    blocks = list(books.blocks.values())
    return Holdings(blocks, _holders(blocks), with_tensors, scanner.limits_met())


class _Books:
    def __init__(self, scanner: Scanner) -> None:
        self.blocks: dict[int, Block] = {}
        self._visits: Counter[Thing] = Counter()
        self._values = {thing: value for value, thing in scanner.found.values()}
        self._training = scanner.training
        self._graphs = GraphWalker(scanner)

    def enter(self, name: str, root: Thing, only_kind: str) -> None:
        for kind, tensor in self._held_by(root):
            for storage in tensors.storages(tensor):
                key = torch_private.storage_key(storage)
                if key not in self.blocks:
                    watch = torch_private.watch_storage(storage)
                    self.blocks[key] = Block(str(tensors.read(tensor, "device")), storage.nbytes(), watch, {})
                self.blocks[key].claims[Claim(name, only_kind or kind)] = None

    def _gradient(self, tensor: torch.Tensor) -> torch.Tensor | None:
        return None if self._training else tensors.gradient(tensor)

    def _lacking_names(self, things: Iterable[Thing]) -> list[Thing]:
        """Once enough names lead to a thing, they lead to all within it, and no further name need go there."""
        return [thing for thing in things if self._visits[thing] < MOST_NAMES]

    def _held_by(self, root: Thing) -> Iterator[tuple[str, torch.Tensor]]:
        if not self._lacking_names([root]):
            return
        for thing in breadth_first(root, lambda holder: self._lacking_names(holder.members.values())):
            self._visits[thing] += 1
            if isinstance(thing, Tensor):
                yield from self._with_dependents("variable", self._values[thing], "gradients")
            elif isinstance(thing, Optimizer):
                state = References([attributes_of(self._values[thing]).get("state")]).tensors
                owners = {id(self._values[owner]) for owner in thing.state}
                yield from (("optimizer state", tensor) for tensor in state if id(tensor) not in owners)
                for parameter in thing.parameters:
                    yield from self._with_dependents(_KINDS[3], self._values[parameter], _KINDS[3])

    def _with_dependents(self, kind: str, tensor: torch.Tensor, grad_kind: str) -> Iterator[tuple[str, torch.Tensor]]:
        yield kind, tensor
        gradient = self._gradient(tensor)
        if gradient is not None:
            yield grad_kind, gradient
        for source in (tensor, gradient):
            for kept in self._graphs.newly_kept(source) if source is not None else ():
                yield from (("graph", each) for each in (kept, self._gradient(kept)) if each is not None)


def _holders(blocks: list[Block]) -> list[Holder]:
    totals: Counter[tuple[Claim, str]] = Counter()
    shared: defaultdict[tuple[Claim, str], Counter[str]] = defaultdict(Counter)
    for block in blocks:
        first = min(block.claims, key=lambda claim: _KINDS.index(claim.kind))
        totals[first, block.device] += block.nbytes
        others = {claim.name: block.nbytes for claim in block.claims if claim.name != first.name}
        shared[first, block.device].update(others)
    return [
        Holder(*claim, device, nbytes, tuple(name for name, n in shared[claim, device].items() if 2 * n >= nbytes))
        for (claim, device), nbytes in totals.most_common()
        if nbytes
    ]


def _remoteness(root: Thing, sizes: Mapping[Module, int]) -> tuple[int, int]:
    """A model comes before a variable for one of its weights, a tensor before its slices, both before a list."""
    if isinstance(root, Module):
        return 0, -sizes[root]
    return (1, -root.nbytes) if isinstance(root, Tensor) else (2, 0)


def _receiver(value: object) -> object:
    """`model.parameters`, shown without its brackets, holds the model."""
    return value.__self__ if type(value) is MethodType else value
