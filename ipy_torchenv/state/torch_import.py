"""The moment at which torch gets imported: waiting for it, and what must be set before it."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.state import registry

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
    if is_imported():
        _note_import()
        callback()
    else:
        finder: Any = _Finder(callback)
        registry.insert(sys.meta_path, finder, first=True)


class _Finder:
    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self not in sys.meta_path:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    loader: Any = _Loader(spec, self._finish)
                    spec.loader = loader
                return spec
        return None

    def _finish(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            _note_import()
            self._callback()


class _Loader:
    """Stands in for torch's loader until the import starts, so that torch keeps no trace of it."""

    def __init__(self, spec: ModuleSpec, finish: Callable[[], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._finish = finish

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._finish()
