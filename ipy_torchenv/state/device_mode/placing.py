"""Brings the operands of a call to one device, or runs the call on another. No write is lost, and none repeated."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ipy_torchenv.core.copies import Reason
from ipy_torchenv.state.device_mode import ops, owners, tally
from ipy_torchenv.state.device_mode.calls import Call, mapped
from ipy_torchenv.state.device_mode.ops import Op, Slot
from ipy_torchenv.state.transfer import is_lacking

HOST = torch.device("cpu")
FAILURES = (RuntimeError, TypeError, ValueError)


def run(home: torch.device, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Devices are compared before the call: some ops take a mix without a word, and give a wrong result."""
    __tracebackhide__ = True
    call = _placed(Call(function, args, kwargs), home)
    try:
        return call.run()
    except FAILURES as error:
        if (instead := after_failure(call, home, error)) is None:
            raise
    return instead.run()


def _placed(call: Call, home: torch.device) -> Call:
    __tracebackhide__ = True
    op = ops.describe(call.function)
    if op is None or op.takes_any_mix or _is_traced():
        return call
    devices = _devices(call)
    if (generator := call.generator()) is not None:
        here = _given_device(call) or next(iter(devices), HOST)
        if generator.device.type != here.type and here.type != "meta":
            return Call(elsewhere, (call, op, generator.device, here, Reason.GENERATOR), {})
    if len(devices) != 1 or devices[0].type != home.type:
        return call
    # Many ops take a CPU scalar as it is, so those are tried first, unless a second try would be unsafe.
    return _gathered(call, op, devices[0], scalars=_draws(call, op) or bool(op.updates))


def after_failure(call: Call, home: torch.device, error: Exception) -> Call | None:
    """The call that can take the place of one that has failed, if there is one."""
    __tracebackhide__ = True
    op = ops.describe(call.function)
    devices = _devices(call)
    if op is None or len(devices) != 1 or devices[0].type != home.type or _is_traced():
        return None
    if isinstance(error, torch.OutOfMemoryError):
        return None
    if not (op.takes_any_mix or _draws(call, op) or op.updates):
        retry = _gathered(call, op, devices[0], scalars=True)
        if retry is not call:
            return Call(run, (home, *retry), {})
    # A random op that is made of several may have drawn before it failed.
    may_have_drawn = _draws(call, op) and op.name.strip("_") not in str(error)
    if not is_lacking(error) or may_have_drawn or home.type == "meta" or _given_device(call):
        return None
    return Call(elsewhere, (call, op, HOST, devices[0], Reason.MISSING), {})


def _gathered(call: Call, op: Op, device: torch.device, *, scalars: bool) -> Call:
    __tracebackhide__ = True
    operands = call.operands()
    updates = _updated(call, op)
    written = _written(call, op)
    updated = [tensor for slot, tensor in operands if slot in updates]
    if len({tensor.device for tensor in written}) > 1:
        return call
    stays_on_host = written[0].is_cpu if written else op.indices is not None and operands[0][1].is_cpu

    def wanted(slot: Slot, tensor: Tensor) -> torch.device:
        # An RNN's overloads have the batch sizes or the hidden state in the same position.
        if stays_on_host or (slot in op.on_host and not tensor.is_floating_point()):
            return HOST
        is_accepted = slot == op.indices or (tensor.dim() == 0 and not scalars)
        return tensor.device if is_accepted else device

    strays = [tensor for slot, tensor in operands if tensor.device != wanted(slot, tensor)]
    if not strays:
        return call
    if stays_on_host and not written:
        owners.refuse_if_owned(operands[0][1], device)
    for tensor in strays:
        if tensor.is_cpu and op.name == "__setitem__" and owners.is_owned(tensor):
            return call  # an assignment is a copy that the user asked for
        if tensor.is_cpu:
            owners.refuse_if_owned(tensor, device)
    if any(tensor.is_cpu and (tensor is other) for tensor in strays for other in updated):
        return Call(elsewhere, (call, op, HOST, device, Reason.WRITTEN), {})

    copies: dict[int, Tensor] = {}  # attention asks whether its query `is` its key

    def brought(slot: Slot, tensor: Tensor) -> Tensor:
        where = wanted(slot, tensor)
        if tensor.device == where:
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor.to(where)
            if stays_on_host:
                tally.add(Reason.MET, device, tensor, about=(written or [operands[0][1]])[0])
            else:
                tally.add(Reason.MET if tensor.is_cpu else Reason.NUMBERS, device, tensor, about=tensor)
        return copies[id(tensor)]

    try:
        return call.with_tensors(brought)
    except TypeError as error:  # MPS has no float64
        if not is_lacking(error):
            raise
    return Call(elsewhere, (call, op, HOST, device, Reason.MISSING), {})


def elsewhere(call: Call, op: Op, there: torch.device, home: torch.device, reason: Reason) -> Any:
    """Runs the call on copies, writes back what it changed, and brings the result home."""
    __tracebackhide__ = True
    device = there if home == HOST else home
    updates = _updated(call, op)
    writes = set(map(id, _written(call, op)))
    copies: dict[int, tuple[Tensor, Tensor]] = {}

    def sent(_: Slot, tensor: Tensor) -> Tensor:
        if tensor.device.type == there.type:
            return tensor
        if id(tensor) not in copies:
            copies[id(tensor)] = tensor, _writable_copy(tensor, there) if id(tensor) in writes else tensor.to(there)
            tally.add(reason, device, tensor, op=op.name)
        return copies[id(tensor)][1]

    away = call.with_tensors(sent)
    if _given_device(call):
        away.kwargs["device"] = there
    # Batch norm saves its statistics for backward, so they go back through aliases that have no version.
    changed = [copies[id(tensor)] for slot, tensor in call.operands() if slot in updates and id(tensor) in copies]
    result = away.run()
    for tensor, copy in changed:
        tensor.data.copy_(copy.data.to(tensor.device))
    with torch.set_grad_enabled(torch.is_grad_enabled() and not op.without_grad):
        for tensor, copy in (copies[key] for key in writes & copies.keys()):
            (tensor if tensor.shape == copy.shape else tensor.resize_(copy.shape)).copy_(copy.to(tensor.device))
            tally.add(reason, device, copy, op=op.name)

    originals = {id(copy): tensor for tensor, copy in copies.values()}

    def returned(tensor: Tensor) -> Tensor:
        if id(tensor) in originals or id(tensor) in writes:
            return originals.get(id(tensor), tensor)
        tally.add(reason, device, tensor, op=op.name)
        return moved_if_possible(tensor, home)

    if op.on_host and op.name.endswith("_sequence"):  # the second result is the lengths, which belong on the CPU
        return returned(result[0]), result[1]
    return mapped(result, returned)


def moved_if_possible(tensor: Tensor, device: torch.device) -> Tensor:
    """A new leaf stays a leaf, and what the device cannot hold stays where it is."""
    try:
        if tensor.is_leaf and tensor.requires_grad:
            return tensor.detach().to(device).requires_grad_()
        return tensor.to(device)
    except (TypeError, RuntimeError) as error:
        if is_lacking(error):
            return tensor
        raise


def _writable_copy(tensor: Tensor, device: torch.device) -> Tensor:
    """The strides decide which numbers a random fill gives. A trainable leaf still refuses writes."""
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    if tensor.is_leaf:
        return copy.copy_(tensor.detach().to(device)).requires_grad_(tensor.requires_grad)
    return copy.copy_(tensor.to(device))


def _written(call: Call, op: Op) -> list[Tensor]:
    is_inplace = any(value is True for slot, value in call.arguments() if slot in op.inplace)
    slots = op.writes | {0, "input"} if is_inplace else op.writes
    return [tensor for slot, tensor in call.operands() if slot in slots]


def _updated(call: Call, op: Op) -> frozenset[Slot]:
    is_idle = op.max_norm and all(value is None for slot, value in call.arguments() if slot in op.max_norm)
    return frozenset() if is_idle else op.updates


def _draws(call: Call, op: Op) -> bool:
    return op.random or any(type(value) is float and value for slot, value in call.arguments() if slot in op.dropout)


def _devices(call: Call) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for _, tensor in call.operands() if not tensor.is_cpu))


def _given_device(call: Call) -> torch.device | None:
    given = call.kwargs.get("device")
    return None if given is None else torch.device(given)


def _is_traced() -> bool:
    """A copy made while the compiler traces would be neither real nor counted."""
    return torch.compiler.is_compiling()
