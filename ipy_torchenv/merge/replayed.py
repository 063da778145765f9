"""The events that the source shows. They stand in for cells that were not logged, and lend lines to those that were."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import syntax
from ipy_torchenv.core.events import ANY_LEAF, Backward, Event, Step
from ipy_torchenv.core.facts import Module, Optimizer, Thing, union
from ipy_torchenv.core.flow import Flow, Kind, Value

_CHANGES = ("sub", "sub_", "add", "add_")
_ONLY_LOOK = ("step", "unscale_", "print", "save", "zero_grad", "state_dict", "load_state_dict", "add_param_group")


def events(flow: Flow) -> list[Event]:
    failed = set(flow.failure.values if flow.failure else ())
    values = (value for value in flow.values if value.context.run >= flow.first_run and value.inputs)
    return [event for value in values for event in _events_of(value, has_failed=value in failed)]


def is_by_hand(event: Event) -> bool:
    """Whether it calls nothing that the run log wraps."""
    if isinstance(event, Step):
        return event.by_hand
    return event.kind == "write" and (event.call.op in ("clear_grad", "set_grad") or event.call.writes is not None)


def is_optimizer(value: Value) -> bool:
    is_torchs = value.path.startswith("torch.optim.") and "lr_scheduler" not in value.path
    return isinstance(value.thing, Optimizer) or (is_torchs and value.kind is Kind.OP)


def is_handed_over(event: Event) -> bool:
    """Whether it gives an optimizer to a library, which may do anything with it."""
    return event.kind == "write" and not is_by_hand(event) and event.call.op != "zero_grad"


def fed_by_hand(flow: Flow) -> int:
    written = [value.writes for value in flow.values if value.writes and value.op != "zero_"]
    grads = [part for target in written for part in (target, *target.inputs[:1]) if part.op == ".grad"]
    return union(value.inputs[0].reach for value in [*flow.ops("set_grad"), *grads])


def _events_of(call: Value, *, has_failed: bool) -> Iterator[Event]:
    if call.kind not in (Kind.OP, Kind.APPLY):
        return
    if call.op == "backward" or (call.op == "grad" and "autograd" in call.path):
        retains_graph = bool(call.keyword("retain_graph") or call.keyword("create_graph"))
        loss = _loss_of(call)
        yield Backward(call=call, loss=loss, bits=loss.reach, retains_graph=retains_graph, has_failed=has_failed)
    elif call.op == "step":
        if optimizer := _optimizer_of(call):
            is_optional, has_closure = syntax.is_every_nth(call.site), _is_given_closure(call, optimizer)
            yield Step(
                call=call, by=optimizer, bits=_bits_of(optimizer), is_optional=is_optional, has_closure=has_closure
            )
    elif call.op == "zero_grad":
        yield _clear(call)
    elif call.op in ("clip_grad_norm_", "clip_grad_value_", "clip_grad_norm"):
        yield Event(kind="clip", call=call)
    elif call.op == "load_state_dict":
        yield Event(kind="load", call=call, bits=_bits_of(call.inputs[0]))
    elif call.op in ("clear_grad", "set_grad") or _writes_gradient(call):
        holder = call.inputs[0]
        yield Event(kind="write", call=call, bits=holder.reach if holder.thing and holder.reach else ANY_LEAF)
    elif call.writes and call.op in _CHANGES and _follows_gradient(call):
        target = call.writes
        by = target.inputs[0] if target.op == ".data" else target
        if bits := (target.reach or target.dropped) | _looped_over(by):
            yield Step(call=call, by=by, bits=bits, by_hand=True)
    elif call.op not in _ONLY_LOOK and "lr_scheduler" not in call.path:
        for optimizer in filter(is_optimizer, call.inputs if call.path else call.inputs[1:]):
            yield Event(kind="write", call=call, bits=_bits_of(optimizer))


def _looped_over(item: Value) -> int:
    """In `for p in model.parameters()`, `p` stands for all of them, though it is left as the last."""
    is_item = any(binding.by_loop for binding in item.bindings)
    return union(whole.reach for whole in item.inputs) if is_item else 0


def _bits_of(holder: Value) -> int:
    return holder.thing.bits if isinstance(holder.thing, Optimizer | Module) else holder.reach


def _clear(call: Value) -> Event:
    holder = call.inputs[0]
    if not (holder.thing or is_optimizer(holder)) or not _bits_of(holder):
        return Event(kind="write", call=call)
    return Event(kind="write" if call.context.conditional else "clear", call=call, bits=_bits_of(holder))


def _loss_of(call: Value) -> Value:
    first = call.inputs[0]
    if not call.path and call.arguments and type(first.thing) is Thing:  # `accelerator.backward(loss)`
        return call.arguments[0]
    if first.op == "scale" and first.arguments:  # `scaler.scale(loss).backward()`
        return first.arguments[0]
    return first


def _optimizer_of(step: Value) -> Value | None:
    """What is, or may have been, an optimizer. `scaler.step(opt)` counts."""
    if known := next(filter(is_optimizer, step.inputs), None):
        return known
    receiver = step.inputs[0]
    return receiver if receiver.thing is None and "lr_scheduler" not in receiver.path else None


def _is_given_closure(step: Value, optimizer: Value) -> bool:
    return step.inputs[0] is optimizer and bool(step.arguments or step.keyword("closure"))


def _writes_gradient(call: Value) -> bool:
    sharing = call.writes.ancestry(lambda value: value.op in (".data", "detach_", "detach")) if call.writes else ()
    return any(value.op == ".grad" for value in sharing)


def _follows_gradient(write: Value) -> bool:
    change = write.inputs[-1].ancestry(lambda value: value.op in ("mul", "div", "neg", ".data"))
    return any(value.op == ".grad" for value in change)
