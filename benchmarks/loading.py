"""`%load_ext`, with torch imported already. Each load happens in a fork of one process, since a second one is free."""

from __future__ import annotations

import compileall
import os
import statistics
import struct
from pathlib import Path

from benchmarks.measuring import run, tell, timed

ROUNDS = 25


def loading(extension: str) -> float:
    reader, writer = os.pipe()
    if os.fork() == 0:
        run("pass")
        os.write(writer, struct.pack("d", timed(lambda: run(f"%load_ext {extension}"))))
        os._exit(0)
    os.close(writer)
    with open(reader, "rb") as pipe:  # noqa: PTH123
        (seconds,) = struct.unpack("d", pipe.read())
    os.wait()
    return float(seconds)


compileall.compile_dir(Path(__file__).parent.parent / "ipy_torchenv", quiet=1)  # as installing does
run("import torch")
tell(
    "%load_ext ipy_torchenv, to %load_ext autoreload",
    statistics.median(loading("ipy_torchenv") / loading("autoreload") for _ in range(ROUNDS)),
)
