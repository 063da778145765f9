"""Keeps a bug in one of our hooks from failing the user's cell."""

from __future__ import annotations

import functools
import logging
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

log = logging.getLogger("ipy_torchenv")

_mentioned: set[str] = set()


def guarded(hook: Callable[Arguments, Result]) -> Callable[Arguments, Result | None]:
    @functools.wraps(hook)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result | None:
        try:
            return hook(*args, **kwargs)
        except Exception as error:
            mention(hook, error)
            return None

    return call


def mention(hook: Callable[..., object], error: Exception) -> None:
    log.debug("%s failed", hook.__qualname__, exc_info=True)
    if hook.__qualname__ not in _mentioned:
        _mentioned.add(hook.__qualname__)
        print(
            f"ipy_torchenv: {hook.__qualname__} failed ({type(error).__name__}: {error}). Your code is not "
            "affected. The `ipy_torchenv` logger has the traceback at DEBUG level.",
            file=sys.stderr,
        )
