"""Splits a magic's line into its options and the rest, which stays as it was typed."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple, TypeVar

from IPython.core.magic_arguments import argument, magic_arguments
from IPython.display import display

from ipy_torchenv.core.errors import TorchEnvError, unknown

Magic = TypeVar("Magic", bound=Callable[..., Any])

_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\s+|.""", re.DOTALL)


class Option(NamedTuple):
    flag: str
    help: str
    value: str | None = None  # its name in the help, if the option takes one


OUTPUT = Option("-o", "Return the result object.")
QUIET = Option("-q", "Display nothing.")

OPTIONS: dict[str, dict[str, Option]] = {}
_parsers: dict[str, ArgumentParser] = {}


def takes(operands: str | None, meaning: str, *options: Option) -> Callable[[Magic], Magic]:
    """Declares a magic's arguments once, for its help, its parser and tab completion."""

    def declare(magic: Magic) -> Magic:
        OPTIONS[magic.__name__] = {option.flag: option for option in options}
        for option in reversed(options):
            how = {"action": "append", "metavar": option.value} if option.value else {"action": "store_true"}
            argument(option.flag, help=option.help, **how)(magic)
        if operands:
            argument("operands", nargs="?", metavar=operands, help=meaning)(magic)
        _parsers[magic.__name__] = magic_arguments(magic.__name__)(magic).parser
        return magic

    return declare


def parse(magic: str, line: str, variables: Container[str] = ()) -> tuple[Namespace, str]:
    """The options, wherever they stand, and the other words. `-x` is an operand if `x` is among `variables`."""
    options = OPTIONS[magic]
    words = list(_words(line))
    given, rest = [], []
    while words:
        word = words.pop(0)
        flag, equals, value = word.partition("=")
        if flag in options and options[flag].value:
            value = value if equals else words.pop(0) if words and not words[0].startswith("-") else ""
            while words and (value.endswith(",") or words[0].startswith(",")) and not words[0].startswith("-"):
                value += words.pop(0)
            if not value:
                raise TorchEnvError(f"`{flag}` needs a value: {flag} {options[flag].value}")
            given.append(f"{flag}={value}")
        elif flag in options and equals:
            raise TorchEnvError(f"`{flag}` takes no value")
        elif word in options or (re.fullmatch("-[a-z]+", word) and all(f"-{letter}" in options for letter in word[1:])):
            given.append(word)
        elif flag in ("-h", "--help"):
            raise TorchEnvError(f"`%{magic}?` shows the help")
        elif re.match("--[a-zA-Z]", word) or (re.fullmatch("-[a-zA-Z]+", word) and word[1:] not in variables):
            raise unknown("option", flag, options)
        else:
            rest.append(word)
    return _parsers[magic].parse_args(given), " ".join(rest)


def only(options: Namespace, name: str) -> str:
    """The value of an option that may be given once; empty if it is not."""
    first, *others = getattr(options, name) or [""]
    if others:
        raise TorchEnvError(f"`--{name}` can be given only once")
    return str(first)


def first_word(text: str) -> tuple[str, str]:
    word, *rest = list(_words(text)) or [""]
    return word, " ".join(rest)


def shown(options: Namespace, result: object) -> object:
    """Carries out `-q` and `-o`."""
    if not options.q:
        display(result)
    return result if options.o else None


def _words(line: str) -> Iterator[str]:
    """Splits at spaces outside quotes and brackets, and drops a trailing comment."""
    word, depth = "", 0
    for piece in _PIECE.findall(line):
        if piece == "#":
            break
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if not piece.isspace() or depth > 0:
            word += piece
        elif word:
            yield word
            word = ""
    if word:
        yield word
