"""What a torch function does with its operands, read from its schemas or its signature."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, NamedTuple

from ipy_torchenv import torch_private
from ipy_torchenv.core.vocabulary import words

Slot = int | str  # an argument's position or keyword


class Op(NamedTuple):
    name: str
    writes: frozenset[Slot]  # in place or as `out=`: the op returns this operand
    updates: frozenset[Slot] = frozenset()  # on the side, as batch norm does its statistics
    on_host: frozenset[Slot] = frozenset()  # read as numbers by the CPU, wherever the rest is
    max_norm: frozenset[Slot] = frozenset()  # if this is given, the embedding table is among the updated
    inplace: frozenset[Slot] = frozenset()  # if this is true, the first operand is among the written
    indices: Slot | None = None  # goes to the tensor that it indexes, and may stay on the CPU
    takes_any_mix: bool = False
    random: bool = False
    dropout: frozenset[Slot] = frozenset()  # random if this is above zero
    without_grad: bool = False


_OWN_MODULES = words(
    "torch torch._C._nn torch._C._fft torch._C._linalg torch._C._special torch._C._sparse torch._ops.aten "
    "torch._tensor torch.functional torch.nn.functional torch.nn.init"
)
_OPERATORS = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_IN_PLACE = frozenset(f"__i{operator}__" for operator in _OPERATORS.split()) | {"__setitem__"}
_WITHOUT_SCHEMA = (
    _IN_PLACE
    | {f"__{side}{operator}__" for operator in _OPERATORS.split() for side in ("", "r")}
    | words("__eq__ __ne__ __lt__ __le__ __gt__ __ge__ __getitem__ apply_ map_ map2_ double cdouble dsmm hsmm saddmm")
)
_BEHIND_PUBLIC_NAMES = words("_pack_padded_sequence _pad_packed_sequence _sparse_mm _sparse_addmm")
_NEVER_REPEATED = words("backward module_load __setstate__ __deepcopy__ set_ resize resize_as share_memory_")
_ANY_MIX = words(
    "to type_as copy_ view_as expand_as reshape_as resize_as_ is_same_size is_set_to result_type broadcast_tensors "
    "atleast_1d atleast_2d atleast_3d new_tensor new_full new_empty new_zeros new_ones"
)
_UPDATED = words("running_mean running_var running_min running_max")
_ON_HOST = words("batch_sizes input_lengths target_lengths tensor_indices_or_sections")
_RANDOM_IN_PYTHON = words("rrelu gumbel_softmax fractional_max_pool2d fractional_max_pool3d")


def describe(function: Callable[..., Any]) -> Op | None:
    """None for a function that is not known, whose operands are then never touched."""
    is_method = getattr(function, "__objclass__", None) is torch_private.TENSOR_BASE
    return _describe(function) if is_method or getattr(function, "__module__", None) in _OWN_MODULES else None


@functools.cache
def _describe(function: Callable[..., Any]) -> Op | None:
    name = function.__name__.partition(".")[0]
    is_private = name.startswith("_") and not name.endswith("__") and name not in _BEHIND_PUBLIC_NAMES
    signatures = _signatures(function, name)
    if is_private or name in _NEVER_REPEATED or not signatures:
        return None

    def slots(names: frozenset[str] | set[str]) -> frozenset[Slot]:
        found = [(position, each) for each_signature in signatures for position, each in enumerate(each_signature)]
        return frozenset(slot for pair in found if pair[1] in names for slot in pair)

    in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
    marked = {
        argument.name
        for schema in torch_private.schemas(name)
        for argument in schema.arguments
        if argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
        if "Tensor" in str(argument.type)  # TorchScript's ops on lists go by the same names
    }
    statistics = _UPDATED | {"scale", "zero_point"} if slots({"running_min"}) else _UPDATED
    return Op(
        name,
        writes=frozenset[Slot]({"out", 0, "input", "tensor"} if in_place else {"out"}) - _read_keywords(signatures),
        updates=slots(statistics | (marked - {"self"})) | (slots({"weight"}) if slots({"max_norm"}) else frozenset()),
        on_host=slots(_ON_HOST | {"lengths"} if name == "_pack_padded_sequence" else _ON_HOST),
        max_norm=slots({"max_norm"}),
        inplace=slots({"inplace"}),
        indices=1 if name in ("__getitem__", "__setitem__", "index_put_") else None,
        takes_any_mix=name in _ANY_MIX,
        random=name in _RANDOM_IN_PYTHON or "dropout" in name or bool(slots({"generator"})),
        dropout=slots({"dropout", "dropout_p"}),
        without_grad=getattr(function, "__module__", None) == "torch.nn.init",
    )


def _signatures(function: Callable[..., Any], name: str) -> list[list[str]]:
    if isinstance(function, FunctionType):
        with contextlib.suppress(ValueError):  # it wraps a built-in
            return [list(inspect.signature(function).parameters)]

    found = [[argument.name for argument in schema.arguments] for schema in torch_private.schemas(name)]
    return found or ([["self"]] if name in _WITHOUT_SCHEMA else [])


def _read_keywords(signatures: list[list[str]]) -> set[str]:
    """`tensor` is what `nn.init.normal_` writes, and what `index_copy_` reads."""
    return {name for signature in signatures for name in signature[1:] if name != "out"}
