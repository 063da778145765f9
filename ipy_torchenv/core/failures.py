"""What an error's text says went wrong. Every wording of torch's that we match, on any device or version, is here."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from typing import NamedTuple

_ENDS = 2_000  # characters at each end of a message; a worker's error has its cause last


class Failure(enum.Enum):
    """Each value is the pattern of its texts. One text may be of several kinds."""

    # Autograd
    NO_GRAPH = r"does not require grad|'(float|int|numpy\.\w+)' object has no attribute 'backward'"
    UNUSED_INPUT = r"appears to not have been used"
    SECOND_BACKWARD = r"backward through the graph a second time"
    OVERWRITTEN = r"modified by an inplace operation"
    LEAF_WRITTEN = r"leaf Variable that requires grad is being used in an in-place"
    HOOK_WITHOUT_GRAPH = r"cannot register a hook on a tensor that doesn't require|can't retain_grad on Tensor that has"
    NUMPY_WITH_GRAPH = r"Can't call numpy\(\) on Tensor that requires grad"
    INFERENCE_TENSOR = r"(?i)inference tensor"
    NONE_USED = r"NoneType"  # often a `.grad`
    NOT_FINITE = r"(?i)\bnan\b|satisfy the constraint|between 0 and 1"

    # Models and optimizers
    NO_PARAMETERS = r"optimizer got an empty parameter list"
    NON_LEAF_PARAMETER = r"can't optimize a non-leaf Tensor"
    MODULE_NOT_INITIALISED = r"before Module.__init__\(\) call|object has no attribute '(_[a-z_]+|training)'"
    CONTAINER_CALLED = r"'(tuple|list|dict)' object is not callable"
    SINGLE_SAMPLE = r"Expected more than 1 value per channel when training"

    # Operands
    DEVICE = (
        r"same device|is not on the expected device|not a lazy tensor|only supports lists of valid tensors"
        r"|Placeholder storage has not been allocated|Tensor for .* is on \w+, but expected"
        r"|Expected .* on (CPU|GPU|device)|indices should be either on"
        r"|Input type \((torch\.cuda\.|MPS|XPU)\w+\) and weight type \(torch\.[A-Z]"
        r"|Input type \(torch\.[A-Z]\w+\) and weight type \((torch\.cuda\.|MPS|XPU)"
    )
    DTYPE = (
        r"same dtype|(?i:expected) (scalar type|dtype|target dtype|floating point type)|scalar types?: |Found dtype"
        r"|Input type \(.*\) and (weight|bias) type|can't be cast to the desired output type|must have the type torch\."
        r"|not implemented for '(Long|Int|Short|Char|Byte|Bool|Half|Float|Double)'|Input dtype must be|mixed dtype"
        r"|does not match weight dtype|Expected self.dtype to be equal|only support floating point"
    )
    SHAPE = (
        r"shapes cannot be multiplied|must match the size|size mismatch|Sizes of tensors must match|batch_size \(\d+\)"
        r"|is invalid for input of size|[Ee]xpected .*(\dD|dimension|size|channels|shape)|stack expects each tensor"
        r"|[Tt]arget size|must be equal to input_size|should contain \d+ elements|multi-target not supported"
        r"|Dimension out of range|inconsistent tensor size|too many indices|shape of the mask"
        r"|doesn't match the broadcast|only for scalar outputs|cannot be converted to Scalar|normalized_shape"
    )
    ANY_SIZE = r"(?i)shape|size|broadcast"  # in a library's own words

    # Under a default device
    GENERATOR_ON_CPU = r"device type for generator"
    NUMPY_FROM_DEVICE = r"can't convert \S+ device type tensor to numpy"
    PINNED_FROM_DEVICE = r"cannot pin "
    DEVICE_IN_WORKER = r"in forked subprocess|initialization error"
    LENGTHS_ON_DEVICE = r"'lengths' argument should be a 1D CPU"

    # The machine
    OUT_OF_MEMORY = r"(?i)out of memory|can't allocate memory|not enough memory"
    WORKER_DIED = r"DataLoader worker .*exited unexpectedly|Can't (pickle|get) |Broken pipe"

    # No rule starts from the rest. They narrow another kind, or answer a call of our own.
    WANTS_FLOAT = r"floating point|not implemented for '[LISCB]|result type Float"
    PARAMETER_NOT_MOVED = r"%torch_move"  # the device mode's own refusal
    DEVICE_FAILED = r"device-side assert|illegal (memory access|instruction)|misaligned address|launch failure|ECC"
    DEVICE_LACKS = (
        r"not (currently |yet )?(implemented|supported) (for|on) |Could not run '"
        r"|only (implemented|supported) (for|on) CPU|doesn't support (float64|complex)|MPS (device )?does not support"
        r"|no implementation for the backend"
        r"|not a lazy tensor"  # said of a CPU tensor that an op has made for itself
    )
    REENTRANT_CHECKPOINT = r"use_reentrant=True"
    DONATED_BUFFER = r"donated buffer"
    NOT_DIFFERENTIABLE = r"is not differentiable with respect to|target should be between"
    FLOAT64 = r"(?i)double"


_SECONDARY = frozenset(list(Failure)[list(Failure).index(Failure.WANTS_FLOAT) :])

# What a text of that kind may name, as the groups of these patterns.
_OPERANDS = {
    Failure.OVERWRITTEN: (
        r"\[(?P<shape>[\d, ]*)\]\].* is at version \d+; expected version (?P<saved_version>\d+)",
        r"output \d+ of (?P<op>[A-Za-z]+?)(Backward\d*)?,",
    ),
    Failure.DTYPE: (r"Found dtype (?P<found>\w+) but expected (?P<expected>\w+)",),
    Failure.ANY_SIZE: (r"^(?P<sizes>[^\n]*)",),
}
_DTYPES = {"Float": "float32", "Double": "float64", "Half": "float16", "Long": "int64", "Int": "int32", "Byte": "uint8"}


class Classified(NamedTuple):
    kinds: frozenset[Failure] = frozenset()
    operands: Mapping[str, str] = {}

    @property
    def may_have_a_rule(self) -> bool:
        return not self.kinds <= _SECONDARY

    def numbers(self, operand: str) -> list[int]:
        return [int(digits) for digits in re.findall(r"\d+", self.operands.get(operand, ""))]

    def dtype(self, operand: str) -> str | None:
        """`float32` for torch's `Float`."""
        return _DTYPES.get(self.operands.get(operand, ""))


def classify(message: str) -> Classified:
    if len(message) > 2 * _ENDS:
        message = f"{message[:_ENDS]}\n{message[-_ENDS:]}"
    kinds = {kind for kind in Failure if re.search(kind.value, message)}
    if Failure.DEVICE in kinds:
        kinds.discard(Failure.DTYPE)  # a tensor's type names its device too
    matches = (re.search(pattern, message) for kind in kinds for pattern in _OPERANDS.get(kind, ()))
    return Classified(
        frozenset(kinds), {name: text for found in matches if found for name, text in found.groupdict().items()}
    )


def says(error: BaseException, kind: Failure) -> bool:
    """For an error that torch has raised in a call of our own."""
    return re.search(kind.value, str(error)) is not None
