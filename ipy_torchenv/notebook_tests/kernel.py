"""Calls `shell/under_test` in a notebook's kernel, in a way that leaves no output, name or execution count."""

from __future__ import annotations

import ast
from queue import Empty
from typing import Any

SECONDS = 600  # for importing torch and starting a GPU on a slow runner

_MODULE = "__import__('importlib').import_module('ipy_torchenv.shell.under_test')"


class KernelFailure(Exception):
    pass


def ask(kernel: Any, function: str, **arguments: object) -> Any:
    """`kernel` is nbval's. The arguments and the answer are literals."""
    call = f"repr({_MODULE}.{function}(**{arguments!r}))"
    request = kernel.kc.execute("", silent=True, user_expressions={"answer": call}, allow_stdin=False)
    for _ in range(SECONDS):
        try:
            reply = kernel.get_message("shell", timeout=1)
        except Empty:
            if not kernel.is_alive():
                raise KernelFailure("the kernel has died") from None
            continue
        if reply["parent_header"].get("msg_id") == request:
            return _answer(reply["content"])
    raise KernelFailure(f"the kernel has not answered in {SECONDS} s")


def _answer(content: dict[str, Any]) -> Any:
    answer = content.get("user_expressions", {}).get("answer") or {"status": "error", **content}
    if "data" in answer:
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))
    kind, words = answer.get("ename"), str(answer.get("evalue"))
    if kind == "ModuleNotFoundError" and "'ipy_torchenv'" in words:
        raise KernelFailure("the notebook's kernel lacks ipy_torchenv; install it there, or add --nbval-current-env")
    raise KernelFailure(words if kind == "TorchEnvError" else f"{kind}: {words}")
