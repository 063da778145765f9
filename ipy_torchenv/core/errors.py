"""The errors that users see."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class TorchEnvError(ValueError):
    """A request that cannot be met. The message is one line, and nothing has been changed."""


class TooMuchToDoUnasked(Exception):
    """A check that nobody asked for would keep the user waiting, and a part of one might mislead."""


class CheckFailed(AssertionError):
    """A strict check found a warning or an error."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: our own frames would only bury the findings.
        return [f"CheckFailed: {self}"]


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely misspells or abbreviates."""
    by_lower = {choice.lower(): choice for choice in choices}
    begun = [choice for choice in by_lower if len(word) > 2 and choice.startswith(word.lower())]
    close = begun or difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.6)
    close = close or [choice for choice in by_lower if len(word) > 2 and word.lower() in choice]
    return by_lower[close[0]] if close else None


def unknown(kind: str, word: str, choices: Iterable[str], also: Iterable[str] = ()) -> TorchEnvError:
    """The error for a word outside `choices`. Spellings in `also` may be suggested but are not listed."""
    listed = list(choices)
    if guess := nearest(word, [*listed, *also]):
        return TorchEnvError(f"unknown {kind} `{word}`; did you mean `{guess}`?")
    return TorchEnvError(f"unknown {kind} `{word}`" + (f"; choose from {', '.join(listed)}" if listed else ""))


def message_of(error: BaseException) -> str:
    """`str(error)` could run a `__str__` of the user's."""
    return " ".join(each for each in vars(BaseException)["args"].__get__(error) if type(each) is str)
