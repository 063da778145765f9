"""Patterns for the messages of torch that several rules look for."""

NO_GRAPH = r"does not require grad|'(float|int|numpy\.\w+)' object has no attribute 'backward'"
NO_PARAMETERS = "optimizer got an empty parameter list"
SECOND_BACKWARD = "backward through the graph a second time"
OVERWRITTEN = "modified by an inplace operation"
DEVICE_ERROR = (
    r"same device|is not on the expected device|not a lazy tensor|only supports lists of valid tensors"
    r"|Placeholder storage has not been allocated|Tensor for .* is on \w+, but expected|Expected .* on (CPU|GPU|device)"
    r"|Input type \((torch\.cuda\.|MPS|XPU)\w+\) and weight type \(torch\.[A-Z]"
    r"|Input type \(torch\.[A-Z]\w+\) and weight type \((torch\.cuda\.|MPS|XPU)|indices should be either on"
)
DTYPE_ERROR = (
    r"same dtype|(?i:expected) (scalar type|dtype|target dtype|floating point type)|scalar types?: |Found dtype"
    r"|Input type \(.*\) and (weight|bias) type|can't be cast to the desired output type|must have the type torch\."
    r"|not implemented for '(Long|Int|Short|Char|Byte|Bool|Half|Float|Double)'|Input dtype must be|mixed dtype"
    r"|does not match weight dtype|Expected self.dtype to be equal|only support floating point"
)
