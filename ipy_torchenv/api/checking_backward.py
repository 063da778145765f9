"""Check a custom backward against finite differences."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ipy_torchenv.api import namespace
from ipy_torchenv.api.results import Gradcheck
from ipy_torchenv.core.gradcheck import Call


def gradcheck(
    function: Callable[..., object], /, *args: object, second_order: bool = False, **kwargs: object
) -> Gradcheck:
    """Check the backward of `function(*args, **kwargs)`, on float64 copies. It runs many passes and changes nothing."""
    caller = sys._getframe(1)
    names = [next(iter(namespace.with_names([each], caller))) for each in (function, *args)]
    if isinstance(owner := getattr(function, "__self__", None), type):
        names[0] = f"{owner.__name__}.{function.__name__}"
    elif names[0] == "argument 1":
        names[0] = getattr(function, "__name__", type(function).__name__)
    given = [f"argument {place}" if name == "argument 1" else name for place, name in enumerate(names[1:], 1)]
    text = f"{names[0]}({', '.join([*given, *kwargs])})"
    return gradcheck_named(text, Call(names[0], function, args, kwargs, [*given, *kwargs]), second_order=second_order)


def gradcheck_named(text: str, call: Call, *, second_order: bool) -> Gradcheck:
    from ipy_torchenv.gradients import checking

    return Gradcheck(**vars(checking.check(call, text, second_order=second_order)))
