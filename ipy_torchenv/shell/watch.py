"""What is said without being asked: a note under an error, and near-certain faults at an optimizer's first step."""

from __future__ import annotations

import re
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from IPython.display import display

from ipy_torchenv.api import records
from ipy_torchenv.core.errors import message_of
from ipy_torchenv.core.guard import guarded
from ipy_torchenv.core.watching import LEVELS, SPOKEN_RULES
from ipy_torchenv.state import registry, torch_import

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from ipy_torchenv.core.findings import Finding
    from ipy_torchenv.shell.session import Session

MOST_LOOKS = 4  # in one cell; Pyro has an optimizer for each parameter

_MAIN_THREAD = threading.main_thread().ident
_MAY_BE_TORCHS = re.compile(r"(?i)tensor|grad|backward|NoneType|module|worker|pickle|not callable")


class Watch:
    def __init__(self, session: Session, settings: Any) -> None:
        self._session = session
        self._settings = settings  # has `level` and `muted`
        self._hooks = ExitStack()
        self._awaits_closures = False
        self._cell = ExitStack()
        # None between cells.
        self._stepped: dict[int, weakref.ref[Optimizer]] | None = {} if session.runs_a_cell() else None
        self._looked_into: set[Hashable] = set()
        self._said: set[Hashable] = set()
        self._instead: Callable[[], object] | None = None
        registry.on_unload(self._hooks.close)
        registry.on_unload(self._cell.close)

    def reaches(self, level: str) -> bool:
        is_forced = level == "record" and self._session.testing.records_all
        return is_forced or LEVELS.index(self._settings.level) >= LEVELS.index(level)

    @guarded
    def attach_to_torch(self) -> None:
        """Also after a change of level."""
        self._hooks.close()
        if not self.reaches("record"):
            self._cell.close()
            records.release()
        if self.reaches("on") and torch_import.is_imported():
            from ipy_torchenv.state import step_hooks

            step_hooks.listen(self._before_step, self._hooks)
            self._awaits_closures = False

    def record_this_cell(self, then: Callable[[], object] | None = None) -> None:
        """`then` reports at its end, in place of all that would be said."""
        self._cell.enter_context(records.recorded())
        self._instead = then or self._instead

    @contextmanager
    def silenced(self) -> Iterator[None]:
        """For a block that is checked at its end anyway."""
        stepped, self._stepped = self._stepped, None
        try:
            yield
        finally:
            self._stepped = stepped

    def before_cell(self) -> None:
        self._stepped = {}
        if self.reaches("record"):
            self.record_this_cell()

    def after_callback(self) -> None:
        pass

    def after_cell(self) -> None:
        stepped, self._stepped = self._stepped or {}, None
        report, self._instead = self._instead, None
        self._cell.close()
        if not self.reaches("record"):
            records.release()
        if report:
            report()
        elif self.reaches("errors") and not self._session.testing.is_silent and (error := self._new_error()):
            self._explain(error)
        elif stepped and self.reaches("on"):
            from ipy_torchenv.probe import first_step

            optimizers = filter(None, (each() for each in stepped.values()))
            self._speak_of({("nan", id(each)) for each in optimizers if first_step.has_nan(each, has_stepped=True)})

    def _before_step(self, optimizer: Optimizer, has_closure: bool) -> None:
        if threading.get_ident() != _MAIN_THREAD:
            from ipy_torchenv.probe import threads

            threads.note_step(optimizer)
        elif has_closure and not self._awaits_closures:  # only now, since a second hook slows every step
            from ipy_torchenv.state import step_hooks

            self._awaits_closures = True
            step_hooks.listen(self._after_closure, self._hooks, after=True)
        elif self._stepped is not None and id(optimizer) not in self._stepped and not has_closure:
            self._first_step(optimizer, self._stepped)

    def _after_closure(self, optimizer: Optimizer, has_closure: bool) -> None:
        if has_closure and self._stepped is not None and id(optimizer) not in self._stepped:
            self._first_step(optimizer, self._stepped)

    def _first_step(self, optimizer: Optimizer, stepped: dict[int, weakref.ref[Optimizer]]) -> None:
        from ipy_torchenv import torch_private
        from ipy_torchenv.probe import first_step

        if threading.get_ident() != _MAIN_THREAD or torch_private.is_inside_torch():
            return
        stepped[id(optimizer)] = weakref.ref(optimizer)
        self._session.note_step(optimizer)
        records.forget()  # unless this cell is being recorded too
        if len(stepped) <= MOST_LOOKS and self._instead is None:
            found = first_step.oddities(optimizer, list(self._session.variables().values()))
            is_scaled = hasattr(optimizer, "found_inf")  # and so skips the gradients that have overflowed
            if not is_scaled and first_step.has_nan(optimizer, has_stepped=False):
                found.add(("nan", id(optimizer)))
            self._speak_of(found)

    def _speak_of(self, oddities: set[Hashable]) -> None:
        if oddities <= self._looked_into or self._session.testing.is_silent:
            return
        from ipy_torchenv.api import inspection

        self._looked_into |= oddities
        findings = inspection.check_named({}, self._settings.muted, unasked=True).findings
        self._show(
            [each for each in findings if each.rule in SPOKEN_RULES and each.severity != "hint" and self._is_new(each)]
        )

    def _is_new(self, finding: Finding) -> bool:
        is_new = finding.key not in self._said
        self._said.add(finding.key)
        return is_new

    def _new_error(self) -> BaseException | None:
        error = self._session.last_error()
        is_new = error is not None and self._session.finished_cells()[-1].error_id == id(error)
        if not (is_new and isinstance(error, Exception) and torch_import.is_imported()):
            return None
        modules = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
        is_torchs = isinstance(error, RuntimeError | IndexError) or _MAY_BE_TORCHS.search(message_of(error))
        return error if is_torchs or any(name.startswith("torch") for name in modules) else None

    def _explain(self, error: BaseException) -> None:
        from ipy_torchenv.api import inspection

        findings, notes = inspection.about_the_error(error, self._settings.muted)
        self._show(findings, notes)

    def _show(self, findings: list[Finding], notes: tuple[str, ...] = ()) -> None:
        from ipy_torchenv.api.results import Remarks

        if findings or notes:
            display(Remarks(tuple(findings), notes=notes))
