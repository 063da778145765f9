"""Under a default device, transformers' `from_pretrained` asks for `accelerate`, which a CPU notebook may lack."""

from __future__ import annotations

import functools
import importlib.util
import sys
from contextlib import ExitStack
from typing import Any

import torch

from ipy_torchenv import torch_private
from ipy_torchenv.probe import movable
from ipy_torchenv.state import imports, move, registry
from ipy_torchenv.state.device_mode import presence

_MODULE = "transformers.modeling_utils"
_KNOWN = ("cuda", "mps", "xpu")  # it may refuse to load onto any other


def install(until: ExitStack) -> None:
    def patch() -> None:
        registry.patch(getattr(sys.modules[_MODULE], "PreTrainedModel", None), "from_pretrained", _moving, until)

    until.callback(imports.when_imported(_MODULE, patch))


def _moving(from_pretrained: Any) -> Any:
    load = from_pretrained.__func__

    @functools.wraps(load)
    def call(cls: type, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        mode = presence.in_this_thread()
        decides = torch_private.device_modes() == [mode] and mode.device.type != "meta"  # no `with torch.device(...)`
        if (
            not decides
            or "device_map" in kwargs
            or (mode.device.type in _KNOWN and importlib.util.find_spec("accelerate"))
        ):
            return load(cls, *args, **kwargs)
        try:
            torch.set_default_device(None)
            loaded = load(cls, *args, **kwargs)
        finally:
            torch_private.set_default_device_mode(mode)
        with ExitStack() as until_moved:
            move.carry_out(movable.plan(mode.device, {}, (), {"model": loaded}), [loaded], until_moved)
        return loaded

    return classmethod(call)
