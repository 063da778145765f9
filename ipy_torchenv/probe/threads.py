"""Finds the other threads that are training.

torch frees gradients and saved tensors without the GIL, so reading those of such a thread can crash the process.
"""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from typing import Any, NamedTuple

_optimizers: weakref.WeakKeyDictionary[threading.Thread, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()


class Training(NamedTuple):
    thread: str
    parameters: frozenset[int] | None  # their ids; None if it may be any

    def covers(self, leaf: object) -> bool:
        return self.parameters is None or id(leaf) in self.parameters

    @property
    def limit(self) -> str:
        return f"the gradients and saved tensors of what the thread `{self.thread}` is training"


def note_step(optimizer: object) -> None:
    _optimizers.setdefault(threading.current_thread(), weakref.WeakSet()).add(optimizer)


def training() -> Training | None:
    """One that has stepped an optimizer and is still alive, or that is in a function which calls `backward`."""
    others = [thread for thread in threading.enumerate() if thread is not threading.current_thread()]
    names, parameters, is_known = [], set[int](), True
    for thread in others:
        if optimizers := list(_optimizers.get(thread, ())):
            parameters.update(id(each) for one in optimizers for group in one.param_groups for each in group["params"])
            names.append(thread.name)
        elif _calls_backward(thread):
            names.append(thread.name)
            is_known = False
    return Training(names[0], frozenset(parameters) if is_known else None) if names else None


def _calls_backward(thread: threading.Thread) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    stack = traceback.walk_stack(frame) if frame else ()
    return any("backward" in (each.f_code.co_name, *each.f_code.co_names) for each, _ in stack)
