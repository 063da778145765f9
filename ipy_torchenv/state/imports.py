"""Waits for the user to import a module, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ipy_torchenv.state import registry


def when_imported(module: str, callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` now if the module is there, or else before its import returns. Returns a way to stop waiting."""
    finder: Any = _Finder(module, callback)
    if sys.modules.get(module) is not None:
        callback()
    else:
        sys.meta_path.insert(0, finder)
    return lambda: registry.remove(sys.meta_path, finder)


class _Finder:
    def __init__(self, module: str, callback: Callable[[], None]) -> None:
        self._module = module
        self._callback = callback

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._module or self not in sys.meta_path:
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
            self._callback()


class _Loader:
    """Stands in for the module's loader until the import starts, so that the module keeps no trace of it."""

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
