"""The moment at which torch gets imported: waiting for it, and what must be set before it."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable

from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.state import imports, registry

MPS_FALLBACK = "PYTORCH_ENABLE_MPS_FALLBACK"

_mps_fallback_at_import: bool | None = None


def is_imported() -> bool:
    return sys.modules.get("torch") is not None


def require_torch(*, for_mps: bool = False) -> None:
    """Import torch. It reads the MPS fallback variable only then, so on a Mac this is the last chance to set it."""
    if not is_imported():
        if for_mps or sys.platform == "darwin":
            registry.default_variable(MPS_FALLBACK, "1")
        try:
            importlib.import_module("torch")
        except ImportError as error:
            raise TorchEnvError(
                f"torch cannot be imported in this kernel ({error}); try `%pip install torch`"
            ) from None
    _note_import()


def mps_fallback_is_on() -> bool:
    return bool(_mps_fallback_at_import)


def _note_import() -> None:
    global _mps_fallback_at_import
    if _mps_fallback_at_import is None:
        _mps_fallback_at_import = os.environ.get(MPS_FALLBACK, "0") != "0"


def when_imported(callback: Callable[[], None]) -> None:
    """Call `callback` now if torch is there, or else before the user's `import torch` returns."""

    def imported() -> None:
        _note_import()
        callback()

    registry.on_unload(imports.when_imported("torch", imported))
