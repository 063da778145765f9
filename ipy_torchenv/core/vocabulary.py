"""What torch's functions and methods do to a graph, by name."""

from __future__ import annotations

import re

from ipy_torchenv.core.flow import Kind, Value


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


DETACHES = words("detach detach_ .data state_dict")
TO_PYTHON = words("item tolist numpy")
HAS_NO_GRADIENT = words(
    "argmax argmin argsort sample multinomial long int bool byte short char eq ne lt le gt ge compare nonzero"
    " bucketize searchsorted .indices"
)
GIVES_INDICES_SECOND = words("max min topk sort median mode kthvalue")
# Their result does not depend on the values of their input.
METADATA = words(
    ".shape .device .dtype .ndim .requires_grad .grad .grad_fn .is_leaf .training size dim numel len range isinstance"
    " zeros_like ones_like empty_like full_like rand_like randn_like new_zeros new_ones new_empty new_full deepcopy"
    " print format str nelement ndimension element_size stride get_device is_floating_point hasattr"
)
ONLY_RECEIVER_COUNTS = words("to type_as view_as expand_as reshape_as")
# They hand on the objects that they are given, in any grad mode.
HANDS_ON = words(
    "parameters named_parameters children named_children modules named_modules list tuple dict zip enumerate"
    " reversed iter next chain filter values items get getattr tqdm"
)
DEVICE_MOVES = words("to cuda cpu xpu")
DTYPE_CASTS = words("to type type_as float double half bfloat16 long int")
MODULE_RETURNS_ITSELF = words("to cuda cpu xpu to_empty float double half bfloat16 train eval apply requires_grad_")
FACTORIES = words(
    "zeros ones empty full rand randn randint randperm arange linspace logspace eye normal tensor as_tensor Tensor"
    " FloatTensor DoubleTensor LongTensor IntTensor from_numpy load"
)
VIEWS = words("view reshape flatten squeeze unsqueeze transpose permute t .T expand narrow select chunk split unbind")
SAVES_OUTPUT = words(
    "relu relu_ sigmoid tanh exp expm1 sqrt rsqrt softmax log_softmax reciprocal tan"
    " ReLU Sigmoid Tanh Softmax LogSoftmax"
)
SAVES_INPUT_AND_OUTPUT = words("norm logsumexp cumprod prod std")
SAVES_NOTHING = VIEWS | words(
    "add add_ sub sub_ neg sum mean clone cat concat stack contiguous to float setitem copy_ append dropout Dropout"
    " Identity Flatten"
)

_TRAINABLE_LAYER = re.compile(
    r"(Lazy)?(Linear|Conv(Transpose)?[123]d|BatchNorm[123]d)|Bilinear|Embedding(Bag)?|(RNN|LSTM|GRU)(Cell)?"
    r"|MultiheadAttention|Transformer((En|De)coder(Layer)?)?|(Layer|Group|RMS)Norm|PReLU"
)
_FROM_VALUES = re.compile(r"torch\.(tensor|(Float|Double|Half|Long|Int)?Tensor)|builtins\.(float|int)|(numpy|math)\..*")


def is_trainable_layer(name: str) -> bool:
    return bool(_TRAINABLE_LAYER.fullmatch(name))


def builds_module(path: str) -> bool:
    return bool(re.fullmatch(r"torch\.nn\.(modules\.\w+\.)?[A-Z]\w*", path)) and not path.endswith(
        (".Parameter", ".Buffer")
    )


def copies_values(value: Value) -> bool:
    """Whether it goes through plain numbers: `.item()`, NumPy, or a new tensor made from old ones."""
    if value.kind is not Kind.OP:
        return False
    from_list = value.path == "torch.as_tensor" and any(source.items for source in value.inputs)
    return from_list or bool(_FROM_VALUES.fullmatch(value.path)) or value.op in TO_PYTHON


def has_no_gradient(value: Value) -> bool:
    if value.kind is Kind.PART and value.op == "[1]":
        source = value.inputs[0]
        return source.kind is Kind.OP and source.op in GIVES_INDICES_SECOND and not source.path.startswith("builtins")
    return value.op in HAS_NO_GRADIENT and not copies_values(value)


def cuts(value: Value) -> bool:
    return value.op in DETACHES or copies_values(value) or has_no_gradient(value)


def computes(value: Value) -> bool:
    """Whether it makes a new tensor, rather than referring to one."""
    return value.kind in (Kind.OP, Kind.APPLY) and value.op not in HANDS_ON and not value.is_module
