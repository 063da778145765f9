"""Runs Graphviz in a process of its own, which can be interrupted, given up on, or crash without the kernel."""

from __future__ import annotations

import contextlib
import importlib.util
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from ipy_torchenv.core.errors import TorchEnvError

MOST_SECONDS = 10

_PROGRAM = """
import os, sys
sys.path.append(sys.argv[1])
import pygraphviz
kind, _, dot = sys.stdin.buffer.read().decode().partition("\\n")
graph = pygraphviz.AGraph(string=dot)
if kind == "png":
    graph.graph_attr.update(dpi=144, bgcolor="white")
sys.stdout.buffer.write(graph.draw(format=kind, prog="dot"))
sys.stdout.flush()
os._exit(0)
"""
_INSTALL = 'For a picture, install pygraphviz 2, which needs no other program: `%pip install "pygraphviz>=2"`.'

_ahead: list[subprocess.Popen[bytes]] = []


class NoLayout(TorchEnvError):
    """The message is one line of advice."""


def svg(dot: str) -> str:
    drawn = image(dot, "svg").decode()
    drawn = re.sub(r"<!--.*?-->\n?|<title>.*?</title>\n?", "", drawn[drawn.index("<svg") :], flags=re.DOTALL)
    drawn = drawn.replace("<svg", '<svg class="ipy-torchenv"', 1)
    # The reader's monospace font may be a little wider than the one that Graphviz has measured.
    return drawn.replace("&#160;", " ").replace("&#45;", "-").replace('font-size="10.00"', 'font-size="9.7"')


@contextlib.contextmanager
def started_ahead() -> Iterator[None]:
    """Starting takes as long as folding a transformer, so the process starts up meanwhile."""
    with contextlib.suppress(NoLayout):
        _ahead.append(_start())
    try:
        yield
    finally:
        while _ahead:
            with _ahead.pop() as process:
                process.kill()


def image(dot: str, kind: str) -> bytes:
    with _ahead.pop() if _ahead else _start() as process:
        try:
            drawn, said = process.communicate(f"{kind}\n{dot}".encode(), MOST_SECONDS)
        except subprocess.TimeoutExpired:
            raise NoLayout(f"Graphviz found no layout in {MOST_SECONDS} s; a lower `--depth` draws less.") from None
        finally:
            process.kill()
    if process.returncode or not drawn:
        reason = said.decode(errors="replace").strip().rpartition("\n")[2] or f"exit status {process.returncode}"
        advice = _INSTALL if re.search("Import|prog", reason) else "Another `--depth` may work."
        raise NoLayout(f"Graphviz failed ({reason}). {advice}")
    return drawn


def _start() -> subprocess.Popen[bytes]:
    try:
        found = importlib.util.find_spec("pygraphviz")
    except (ImportError, ValueError):
        found = None
    if found is None or found.origin is None:
        raise NoLayout(_INSTALL)
    # Without `site`, it starts sooner, and no file of the user's stands in for a module.
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(found.origin).parent.parent)]
    try:
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    except OSError as error:
        raise NoLayout(f"Graphviz could not be started: {error}") from None
