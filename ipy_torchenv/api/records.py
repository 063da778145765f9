"""Recording, and what the last one has left for a check."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ipy_torchenv.api import notebook
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.state import imports, registry

if TYPE_CHECKING:
    from ipy_torchenv.core.recording import Recording
    from ipy_torchenv.record.log import Log


@dataclass
class _Kept:
    log: Log
    run: int = 0  # the place of the last recorded cell among all that ran
    is_running: bool = False


_kept: _Kept | None = None


@contextmanager
def recording() -> Iterator[None]:
    """Record a block, so that a `check()` in it sees what the finished graph cannot show."""
    try:
        with recorded():
            yield
    finally:
        release() if notebook.current else forget()


@contextmanager
def recorded() -> Iterator[None]:
    """Adds to the log of earlier cells, whose tensors this one may use. It may begin before torch is imported."""
    with ExitStack() as until_the_end:
        if not is_recording():
            until_the_end.callback(imports.when_imported("torch", guarded(lambda: _start(until_the_end))))
        yield


def is_recording() -> bool:
    return _kept is not None and _kept.is_running


def latest(last_training: int) -> Recording | None:
    """None once a later cell, the one at `last_training`, has trained without being recorded."""
    return _kept.log.facts() if _kept and (_kept.is_running or last_training <= _kept.run) else None


def release() -> None:
    if _kept and not _kept.is_running:
        _kept.log.release()


def forget() -> None:
    global _kept
    if not is_recording():
        release()
        _kept = None


def _start(until: ExitStack) -> None:
    global _kept
    from ipy_torchenv.record.log import Log
    from ipy_torchenv.state.recorder import Recorder

    kept = _kept = _kept or _Kept(Log())
    kept.run, kept.is_running = len(notebook.current.finished_cells()) if notebook.current else 0, True
    registry.on_unload_once(forget)
    recorder = Recorder(kept.log)
    until.callback(setattr, kept, "is_running", False)
    until.callback(guarded(recorder.stop))
    recorder.start()
