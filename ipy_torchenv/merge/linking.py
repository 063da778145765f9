"""Joins a replay to the live objects, and works out which leaves each value's gradient would reach."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Facts, Module, Optimizer, Tensor, Thing, bits_of, union
from ipy_torchenv.core.flow import Flow, Kind, Value

_Link = tuple[Value, Thing, tuple[Thing, ...]]

UNSEEN_BITS = 64  # for trainable things that no longer exist; two that share a bit only make a rule more cautious


def link(flow: Flow, facts: Facts) -> None:
    _link_all(_named(flow.variables, facts.variables))
    for frame in facts.error.frames if facts.error and flow.failure else ():
        for site, variables in flow.failure.scopes if flow.failure else ():
            if site.covers(frame.code):
                _link_all(_named(variables, frame.variables))
    for value in flow.values:
        if value.kind is Kind.PART and value.thing is None:
            _link_all(_through_holder(value))
    for value in flow.values:
        value.layer = _called_layer(value)
    _trace_gradients(flow, len(facts.leaves))


def _called_layer(value: Value) -> Module | None:
    first = value.inputs[0].thing if value.inputs and value.kind in (Kind.APPLY, Kind.OP) else None
    if first and value.kind is Kind.OP and value.op != "forward":
        first = None if value.path else first.members.get(f".{value.op}")  # `model.encoder(x)`
    return first if isinstance(first, Module) else None


def _named(values: Mapping[str, Value], things: Mapping[str, Thing]) -> list[_Link]:
    return [(value.current, things[name], ()) for name, value in values.items() if name in things]


def _through_holder(part: Value) -> Iterator[_Link]:
    holder = part.inputs[0]
    # An item that was replaced afterwards is not the one that is there now.
    if holder.thing and part.op in holder.thing.members and part.op not in holder.members:
        yield part, holder.thing.members[part.op], _members(holder.peers, part.op)


def _link_all(links: Iterable[_Link]) -> None:
    queue = deque(links)
    while queue:
        value, thing, peers = queue.popleft()
        if value.thing is None and _fits(value, thing):
            value.thing, value.peers = thing, peers
            queue += _implied(value, thing, peers)


def _fits(value: Value, thing: Thing) -> bool:
    if value.kind is Kind.INSTANCE or (value.is_module and value.path.startswith("torch.nn.")):
        return value.op in (thing.type_name, f"Lazy{thing.type_name}") or thing.type_name.endswith(value.op)
    if value.kind is Kind.CONTAINER:
        return not isinstance(thing, Tensor | Module)
    return value.kind not in (Kind.CONSTANT, Kind.FUNCTION, Kind.CLASS)


def _implied(value: Value, thing: Thing, peers: tuple[Thing, ...]) -> Iterator[_Link]:
    is_sampled = not value.exact or any(step.startswith("[?") for step in value.members)
    holders = (peers or (thing,)) if is_sampled else ()
    held = [member for each in holders for step, member in each.members.items() if step[0] == "["]
    for step, member in value.members.items():
        if step in thing.members:
            yield member.current, thing.members[step], _members(peers, step)
        elif step.startswith("[?") and held:
            yield member.current, held[0], tuple(held)
    for index, item in enumerate(value.items or []):
        if not value.exact:
            fitting = [member for member in held if _fits(item, member)]
            if fitting:
                yield item.current, fitting[min(index, len(fitting) - 1)], tuple(fitting)
        elif (step := f"[{index}]") in thing.members:
            yield item.current, thing.members[step], _members(peers, step)
    if value.op == "TensorDataset" and (columns := thing.members.get(".tensors")):
        yield from (
            (given, column, ()) for given, column in zip(value.arguments, columns.members.values(), strict=False)
        )
    elif value.op in ("DataLoader", "Subset") and value.inputs and ".dataset" in thing.members:
        yield value.keywords.get("dataset") or value.inputs[0], thing.members[".dataset"], ()
    elif isinstance(thing, Module | Optimizer) and value.kind is Kind.EITHER:
        yield from ((option, thing, peers) for option in value.inputs if not _was_replaced(option, value))
    elif isinstance(thing, Module) and value.kind is Kind.OP and value.op in vocabulary.MODULE_RETURNS_ITSELF:
        yield from ((receiver, thing, peers) for receiver in value.inputs[:1])
    elif value.writes and not (isinstance(thing, Tensor) and not thing.is_leaf):
        yield value.writes, thing, peers


def _was_replaced(option: Value, choice: Value) -> bool:
    """After `if resume: model = load()`, nothing says which of the two models is alive."""
    return option.context.run != choice.context.run


def _members(things: tuple[Thing, ...], step: str) -> tuple[Thing, ...]:
    return tuple(thing.members[step] for thing in things if step in thing.members)


def _trace_gradients(flow: Flow, live_leaves: int) -> None:
    for value in flow.values:
        unseen = 1 << (live_leaves + int(value.order) % UNSEEN_BITS)
        incoming = 0 if value.op in vocabulary.METADATA else _incoming(value, unseen)
        value.is_vague = _is_vague(value)
        if (
            vocabulary.cuts(value)
            or vocabulary.starves_checkpoint(value)
            or (value.context.off and vocabulary.computes(value))
        ):
            value.dropped, incoming = 0 if value.is_vague else incoming, 0
        value.reach = _own_reach(value, incoming, unseen)
        value.behind = union([value.reach, value.dropped, *(source.behind for source in value.inputs)])


def _is_vague(value: Value) -> bool:
    if value.thing or value.kind is Kind.APPLY or not value.inputs:
        return False
    holder = value.inputs[0]
    if (
        value.kind is Kind.PART
        and value.op[0] == "."
        and (holder.is_module or holder.kind is Kind.INSTANCE or isinstance(holder.thing, Module))
    ):
        return value.op not in (".weight", ".bias")
    carriers = [source.is_vague for source in value.inputs if source.reach]
    return bool(carriers) and all(carriers)


def _incoming(value: Value, unseen: int) -> int:
    first = value.inputs[0] if value.inputs else None
    bits = union(source.reach for source in value.inputs[1:])
    if first is None:
        return 0
    if value.kind is Kind.OP and not value.path and first.thing and (layer := first.thing.members.get(f".{value.op}")):
        return bits | union(map(_bits_of, _members(first.peers, f".{value.op}") or (layer,)))  # `model.encoder(x)`
    if value.kind is Kind.APPLY and first.thing is None and not first.is_module:
        bits |= unseen  # an unknown callable may hold parameters
    return bits | first.reach


def _own_reach(value: Value, incoming: int, unseen: int) -> int:
    thing = value.thing
    if isinstance(thing, Module) or (isinstance(thing, Tensor) and (thing.trainable or thing.is_parameter)):
        return union(map(_bits_of, value.peers or (thing,)))
    if isinstance(thing, Tensor) and thing.graph:
        return incoming | thing.graph.reach
    if value.declared and not isinstance(thing, Tensor):
        return incoming | unseen if value.inputs and not vocabulary.cuts(value) and value.op != "Parameter" else unseen
    if value.is_module and value.op not in vocabulary.MODULE_RETURNS_ITSELF:
        holds_weights = value.kind is not Kind.OP or value.op == "deepcopy" or vocabulary.is_trainable_layer(value.op)
        return incoming | (unseen if holds_weights else 0)
    if thing and value.kind is not Kind.CONTAINER and not isinstance(thing, Tensor | Optimizer):
        return incoming | _bits_of(thing)
    return incoming


def _bits_of(thing: Thing) -> int:
    if thing.used_bits is None:  # every mention of a model or a long list asks
        thing.used_bits = _all_bits_of(thing)
    return thing.used_bits


def _all_bits_of(thing: Thing) -> int:
    if isinstance(thing, Module):  # with what it holds unregistered, which its forward may use all the same
        plain = (held for module in thing.tree for held in module.plain.values())
        return thing.bits | union(_bits_of_contents(held) for held in plain)
    return _bits_of_contents(thing)


def _bits_of_contents(thing: Thing) -> int:
    return bits_of(thing.contents(Tensor)) | union(module.bits for module in thing.contents(Module))
