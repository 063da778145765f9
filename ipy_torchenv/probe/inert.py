"""Which objects are worth opening in a search for tensors."""

from __future__ import annotations

import types

import torch

from ipy_torchenv.probe.classes import ClassView, derives_from

_INERT = (
    *(str, bytes, bytearray, int, float, complex, range, type, types.NoneType, property, staticmethod, classmethod),
    *(types.ModuleType, types.FunctionType, types.BuiltinFunctionType, types.MethodType, types.GeneratorType),
    *(types.FrameType, types.TracebackType, BaseException, torch.dtype, torch.device, torch.autograd.graph.Node),
)
_INERT_PACKAGES = frozenset(
    ["IPython", "ipykernel", "ipy_torchenv", "logging", "matplotlib", "numpy", "pandas", "pathlib", "traitlets"]
)


class Views:
    def __init__(self) -> None:
        self._by_id: dict[int, ClassView | None] = {}  # a metaclass may define `__hash__`

    def of(self, cls: type) -> ClassView | None:
        """None if its objects are not."""
        if id(cls) not in self._by_id:
            view = ClassView(cls)
            is_inert = derives_from(cls, _INERT)
            self._by_id[id(cls)] = None if is_inert or view.module.partition(".")[0] in _INERT_PACKAGES else view
        return self._by_id[id(cls)]
