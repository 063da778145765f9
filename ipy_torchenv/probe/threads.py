"""Finds the other threads that may be training.

torch frees gradients and saved tensors without the GIL, so reading those of such a thread can crash the process.
Nothing tells which tensors a thread will touch, so while there is one, those of no tensor are read.
"""

from __future__ import annotations

import sys
import threading
import traceback
import weakref
from queue import SimpleQueue
from types import FrameType
from typing import Any, NamedTuple

from ipy_torchenv.probe import reach
from ipy_torchenv.probe.classes import attributes_of

# The threads that these start never train, though they handle tensors.
_HELPERS = ("torch.utils.data.", "torch._inductor.", "multiprocessing.queues", "tqdm.", "ipy_torchenv.")
_LAUNCHERS = ("threading", "ipykernel.ipkernel")  # ipykernel 6.29 wraps the `run` of every thread
_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")
_TASK = ("_target", "_args", "_kwargs", "function", "args", "kwargs")  # the attributes of a Thread, and of a Timer

_noted: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


class Training(NamedTuple):
    thread: str
    is_certain: bool

    @property
    def statement(self) -> str:
        return f"the thread `{self.thread}` {'is' if self.is_certain else 'may be'} training"

    @property
    def limit(self) -> str:
        return f"the gradients and saved tensors of what {self.statement}, which could be any tensor"


def note_training() -> None:
    """Marks the calling thread as training for as long as it lives, except while it is an idle worker of a pool."""
    _noted.add(threading.current_thread())


def training() -> Training | None:
    """One that has been marked, or whose code can lead to torch."""
    # Without this frame, which would hold itself and so every caller's variables until the next collection.
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    threads = {thread.ident: thread for thread in threading.enumerate()}
    for ident, frame in frames.items():
        thread = threads.get(ident)  # `threading` knows nothing of one that `_thread` has started
        if _may_train(thread, frame):
            return Training(thread.name if thread else str(ident), thread in _noted)
    return None


def _may_train(thread: threading.Thread | None, innermost: FrameType) -> bool:
    stack = [frame for frame, _ in traceback.walk_stack(innermost)]
    modules = [reach.module_name(frame.f_globals) for frame in reversed(stack)]
    modules = [module for module in modules if module not in _LAUNCHERS]
    starter = modules[0] if modules else ""
    if starter.startswith(_HELPERS):
        return False
    attributes = attributes_of(thread)
    if starter in _POOLS and all(map(reach.is_standard, modules)):
        return _has_jobs_waiting(attributes.get("_args", ()))
    if thread in _noted:
        return True
    # The task counts too, since a thread that has only just started, or a timer, is not in it yet.
    return reach.leads_to_torch(stack, [thread, *map(attributes.get, _TASK)])


def _has_jobs_waiting(arguments: tuple[Any, ...]) -> bool:
    return any(type(argument) is SimpleQueue and not argument.empty() for argument in arguments)
