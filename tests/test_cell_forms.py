"""A cell under `%%nograd`, `%%torch_device` or `%%torch_env` behaves as a plain cell, and its state ends with it."""

import re

import pytest

STATE = "torch.is_grad_enabled(), torch.empty(1).device.type, str(torch.get_default_dtype())"
DEFAULT = (True, "cpu", "torch.float32")

forms = pytest.mark.parametrize(
    ("magic", "inside"),
    [
        ("%%nograd", (False, "cpu", "torch.float32")),
        ("%%nograd --inference", (False, "cpu", "torch.float32")),
        ("%%torch_device meta  # shapes only", (True, "meta", "torch.float32")),
        ("%%torch_env dtype=float64 grad=off", (False, "cpu", "torch.float64")),
    ],
)


@forms
def test_the_last_expression_is_shown(kernel, magic, inside):
    reply = kernel.ok(f"{magic}\nkept = 1\n{STATE}")
    assert (reply.result, reply.stdout) == (repr(inside), "")
    assert kernel.value(f"kept, {STATE}") == (1, *DEFAULT)
    assert kernel.ok(f"{magic}\n1 + 1;").result is None


@forms
def test_an_error_gives_one_traceback_with_the_right_line(kernel, magic, inside):
    reply = kernel.run(f"{magic}\nseen = {STATE}\n\n1 / 0")
    assert reply.status == "error"
    assert [error["ename"] for error in reply.errors] == ["ZeroDivisionError"]
    assert re.search(r"-> 4 1 / 0", reply.traceback)
    assert "ipy_torchenv" not in reply.traceback
    assert kernel.value(f"seen, ({STATE})") == (inside, DEFAULT)


@forms
def test_an_interrupt_restores_the_state(kernel, magic, inside):
    loop = "import time\nprint('started', flush=True)\nwhile True:\n    time.sleep(0.01)"
    reply = kernel.run(f"{magic}\nseen = {STATE}\n{loop}", interrupt_on="started")
    assert [error["ename"] for error in reply.errors] == ["KeyboardInterrupt"]
    assert kernel.value(f"seen, ({STATE})") == (inside, DEFAULT)


@forms
def test_top_level_await(kernel, magic, inside):
    assert kernel.ok(f"{magic}\nimport asyncio\nawait asyncio.sleep(0.01)\n{STATE}").result == repr(inside)
    assert kernel.value(STATE) == DEFAULT


def test_a_syntax_error_changes_nothing(kernel):
    reply = kernel.run("%%nograd\nx = 1\ndef")
    assert "line 3" in reply.traceback
    assert kernel.value(STATE) == DEFAULT


def test_a_refused_setting_does_not_run_the_body(kernel):
    kernel.refusal("%%torch_device hpu\nran = True")
    assert not kernel.value("'ran' in globals()")


@pytest.mark.parametrize(
    "magics",
    ["%%nograd\n%%torch_device meta", "\n%%torch_device meta\n\n%%nograd", "%%torch_device meta\n%%nograd\n%%time"],
)
def test_they_stack(kernel, magics):
    assert kernel.ok(f"{magics}\n{STATE}").result == repr((False, "meta", "torch.float32"))
    assert kernel.value(STATE) == DEFAULT


@pytest.mark.parametrize("outer", ["%%capture", "%%time"])
def test_under_another_cell_magic(kernel, outer):
    kernel.ok(f"{outer}\n%%nograd\nseen = torch.is_grad_enabled()")
    assert kernel.value(f"seen, {STATE}") == (False, *DEFAULT)


def test_the_earlier_state_comes_back_and_other_keys_keep_their_changes(kernel):
    kernel.ok("%nograd --inference")
    assert kernel.ok("%%nograd off\n%torch_device meta\ntorch.is_grad_enabled()").result == "True"
    assert kernel.value("torch.is_inference_mode_enabled(), torch.empty(1).device.type") == (True, "meta")


def test_a_silent_execution_and_a_nested_blank_cell(kernel):
    kernel.ok("%%nograd\nseen = torch.is_grad_enabled()", silent=True)
    assert kernel.value(f"seen, {STATE}") == (False, *DEFAULT)
    assert kernel.ok("%%nograd\nget_ipython().run_cell('')\nprint(torch.is_grad_enabled())").stdout == "False\n"


def test_called_with_the_body_as_a_string(kernel):
    assert kernel.value("get_ipython().run_cell_magic('nograd', '', 'x = 1\\ntorch.is_grad_enabled()')") is False
    assert kernel.value(f"x, {STATE}") == (1, *DEFAULT)


def test_unloading_inside_the_cell(kernel):
    kernel.ok("%%nograd\n%unload_ext ipy_torchenv")
    assert kernel.value(STATE) == DEFAULT
