"""New processes that need not import torch again: each test worker forks them from a server that has."""

import atexit
import functools
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

SERVER = str(Path(__file__).with_name("fork_server.py"))
# Never `ipy_torchenv`, nor a library that it treats differently once imported.
WITH_TORCH = ("ipykernel.kernelapp", "ipykernel.debugger", "torch", "torch._dynamo")
WITH_PYTEST = ("pytest", "nbformat", "jupyter_client", "ipykernel.kernelspec")

# A GPU's driver does not survive a fork, nor do the system libraries of macOS. The variable is for testing without.
IS_SAFE = sys.platform == "linux" and not torch.accelerator.is_available() and not os.environ.get("TESTS_NO_FORK")


def python_m(imported):
    """What to put in place of `python -m`. Where forking is safe, the process starts with these modules imported."""
    if not IS_SAFE:
        return [sys.executable, "-m"]
    return [sys.executable, "-I", "-S", SERVER, "run", _address(imported)]


@functools.cache
def _address(imported):
    folder = tempfile.TemporaryDirectory()
    address = f"{folder.name}/socket"
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()  # already here, so that a request can wait for the imports
        server = subprocess.Popen(
            [sys.executable, SERVER, "serve", str(listener.fileno()), *imported],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env=os.environ | {"JPY_PARENT_PID": str(os.getpid())},  # ipykernel reads it on import
            start_new_session=True,
        )
    atexit.register(_stop, server, folder)
    return address


def _stop(server, folder):
    server.stdin.close()
    server.wait()
    folder.cleanup()
