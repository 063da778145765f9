"""From running code to its source."""

from __future__ import annotations

import linecache
from types import CodeType

from ipy_torchenv.core.facts import Code

_MOST_FILES = 256

_texts: dict[str, tuple[list[str], str]] = {}


def place(code: CodeType, line: int) -> Code:
    """The many places in one file share its text."""
    file = code.co_filename
    lines, known = linecache.getlines(file), _texts.get(file)
    if known is None or known[0] is not lines:
        if len(_texts) > _MOST_FILES:
            _texts.clear()
        known = _texts[file] = lines, "".join(lines)
    return Code(file, known[1], line, code.co_name)
