#!/usr/bin/env python3
"""Set up `.venv` in this checkout, then open the tour, run the tests or run the linters.

Further arguments go to JupyterLab or pytest.
"""

import argparse
import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")

# Each task is also the name of the extra that holds its dependencies.
TASKS = {
    "tour": [["jupyterlab", "--notebook-dir=notebooks", "--LabApp.default_url=/lab/tree/tour.ipynb"]],
    "test": [["pytest", "--numprocesses", "auto", "--maxprocesses", "4", "--dist", "worksteal"]],
    "lint": [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"]],
}


def run_module(*arguments: str) -> None:
    # With the environment first on PATH, Jupyter's `python3` kernel is this one.
    path = f"{PYTHON.parent}{os.pathsep}{os.environ.get('PATH', '')}"
    process = subprocess.Popen([str(PYTHON), "-m", *arguments], cwd=ROOT, env={**os.environ, "PATH": path})
    while process.returncode is None:
        try:
            process.wait()
        except KeyboardInterrupt:
            continue  # the child got the same Ctrl-C and decides; JupyterLab asks before it stops
    if process.returncode:
        sys.exit(process.returncode)


def install(extra: str) -> None:
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes())
    stamp = VENV / f"installed-{extra}"
    if PYTHON.exists() and stamp.exists() and stamp.read_text() == wanted.hexdigest():
        return
    print(f"Installing into {VENV}; the first time takes a few minutes.", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, clear=True, symlinks=os.name != "nt")
    run_module("pip", "install", "--quiet", "--constraint", "constraints.txt", "--editable", f".[{extra}]")
    stamp.write_text(wanted.hexdigest())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if sys.version_info < (3, 10):  # noqa: UP036  (this script is what an older Python meets first)
        sys.exit("ipy_torchenv needs Python 3.10 or newer.")
    install(options.task)
    if options.task == "tour" and hasattr(os, "geteuid") and os.geteuid() == 0:
        options.arguments.append("--allow-root")  # as in most containers
    for command in TASKS[options.task]:
        run_module(*command, *options.arguments)


if __name__ == "__main__":
    main()
