"""Lets the body of `%%nograd` and its siblings run as the cell itself.

A cell magic that runs its own body reports success when the body fails, and cannot `await`. So the magic's line
becomes a call that holds the state until the cell ends, and the body stays where it is, line for line.
"""

from __future__ import annotations

import re

from IPython.core.inputtransformer2 import cell_magic, leading_indent

from ipy_torchenv.core.cells import REST_OF_CELL

_OPENING = re.compile(r"%%(nograd|torch_device|torch_env|check_graph|show_grads)(?:[ \t]+(.*?))?\s*")
_REPORTING = ("check_graph", "show_grads")
_NEEDS_THE_RESULT = re.compile(r"\s(--strict|-q?oq?)(\s|$)")  # after the cell has ended, it can neither fail nor return


class Unwrapper:
    has_side_effects = True  # keeps the terminal from treating the cell as complete after one line

    def __call__(self, lines: list[str]) -> list[str]:
        opening = _OPENING.fullmatch(lines[0]) if lines else None
        start = next((index for index in range(1, len(lines)) if lines[index].strip()), None)
        if opening is None or start is None or (opening[1] in _REPORTING and _NEEDS_THE_RESULT.search(lines[0])):
            return lines
        call = f"get_ipython().run_cell_magic({opening[1]!r}, {opening[2] or ''!r}, {REST_OF_CELL!r})\n"
        return [call, *lines[1:start], *cell_magic(self(leading_indent(lines[start:])))]
