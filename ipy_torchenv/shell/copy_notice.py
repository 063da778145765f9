"""Says after a cell that the device mode made many or large copies in it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ipy_torchenv.core.copies import pending

if TYPE_CHECKING:
    from ipy_torchenv.core.facts import Code
    from ipy_torchenv.core.findings import Location
    from ipy_torchenv.shell.session import Session

MANY = 50
LARGE = 16 * 2**20


class CopyNotice:
    def __init__(self, session: Session) -> None:
        self._session = session

    def before_cell(self) -> None:
        pending.clear()

    def after_callback(self) -> None:
        pending.clear()

    def after_cell(self) -> None:
        made = list(pending.values())
        pending.clear()
        is_costly = sum(each.number for each in made) >= MANY or sum(each.nbytes for each in made) >= LARGE
        if is_costly and not self._session.testing.is_silent:
            from ipy_torchenv.render import copies

            worst = max(made, key=lambda each: each.number / MANY + each.nbytes / LARGE)
            print(f"note: {copies.line(made, worst, worst.code and self._locate(worst.code))}")

    def _locate(self, code: Code) -> Location | None:
        from ipy_torchenv.source.parsing import parse_cell
        from ipy_torchenv.source.replay import replay_cells

        for run in reversed(self._session.finished_cells()):
            unit = parse_cell(run.text, self._session.to_python, run.number)
            if unit and unit.holds(code):
                return unit.location(code.line)
        # In the body of `%%time`, or in a file.
        return replay_cells(self._session.finished_cells()[-1:], self._session.to_python).locate(code)
