"""What the public functions use of the notebook that they run in, if there is one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ipy_torchenv.core.cells import CellRun
    from ipy_torchenv.state.ledger import Ledger


class Notebook(Protocol):
    @property
    def ledger(self) -> Ledger | None: ...

    @property
    def to_python(self) -> Callable[[str], str]: ...

    def now(self) -> tuple[int | None, str]:
        """The running cell's number, and the words for a change made at this moment."""

    def variables(self) -> Mapping[str, object]: ...

    def finished_cells(self) -> Sequence[CellRun]: ...

    def running_cell(self) -> CellRun | None:
        """The cell that is running, up to the line that it has reached."""

    def last_error(self) -> BaseException | None: ...


current: Notebook | None = None
