"""Random sequences of magics, plain torch calls, failing cells and reloads, in a real kernel."""

import hypothesis
from conftest import START_OVER
from hypothesis import strategies

TRUTH = """
import sys, torch
from torch.optim import optimizer

def truth():
    grad = "inference" if torch.is_inference_mode_enabled() else "enabled" if torch.is_grad_enabled() else "no_grad"
    return {
        "device": torch.ones(0).device.type,
        "grad": grad,
        "dtype": str(torch.ones(0).dtype)[6:],
        "autocast": str(torch.get_autocast_dtype("cpu"))[6:] if torch.is_autocast_enabled("cpu") else "off",
        "matmul": torch.get_float32_matmul_precision(),
        "anomaly": "on" if torch.is_anomaly_enabled() else "off",
    }

def installed():
    shell = get_ipython()
    ours = [mode for mode in torch.overrides._get_current_function_mode_stack() if "torchenv" in type(mode).__module__]
    return (
        {event: list(hooks) for event, hooks in shell.events.callbacks.items()},
        (list(shell.input_transformers_cleanup), list(sys.meta_path), ours, sys.gettrace(), sys.getprofile()),
        (dict(optimizer._global_optimizer_pre_hooks), dict(optimizer._global_optimizer_post_hooks)),
        (torch.autograd.backward, torch.autograd._engine_run_backward, torch.overrides.has_torch_function),
        (dict(vars(torch.utils.data.DataLoader)), dict(vars(torch.optim.Adam)), torch.is_inference_mode_enabled()),
    )
"""
SETTINGS = ["device=meta", "device=cpu", "grad=no_grad", "grad=inference", "grad=enabled", "dtype=float64"]
SETTINGS += ["autocast=bfloat16", "autocast=off", "matmul=high", "anomaly=on", "dtype=float64 device=nowhere"]
PLAIN_CALLS = [
    *(f"torch.set_grad_enabled({flag})" for flag in (True, False)),
    *(f"torch.set_default_device({device!r})" for device in ("meta", None)),
    *(f"torch.set_default_dtype(torch.{dtype})" for dtype in ("float32", "float64")),
    "torch.set_float32_matmul_precision('medium')",
    "torch.set_anomaly_enabled(False)",
]
OTHERS = ["%nograd", "%nograd off", "%torch_device meta --plain", "%torch_env --reset", "%reload_ext ipy_torchenv"]
OTHERS += ["%torch_watch record", "%torch_watch off", "1 / 0", "def", "with torch.device('cpu'): 1 / 0"]

settings = strategies.sampled_from(SETTINGS)
lines = strategies.sampled_from(PLAIN_CALLS + OTHERS) | settings.map("%torch_env {}".format)
openings = strategies.sampled_from(["%%nograd", "%%check_graph", "%%show_grads", "%%capture"])
openings |= settings.map("%%torch_env {}".format)
cells = lines | strategies.tuples(lines | openings, lines, lines).map("\n".join)


def test_what_is_shown_is_what_torch_says_and_unloading_leaves_nothing(warm_kernel):
    kernel = warm_kernel

    @hypothesis.settings(max_examples=60, derandomize=True, deadline=None, database=None)
    @hypothesis.given(strategies.lists(cells, min_size=2, max_size=8))
    def check(sequence):
        kernel.ok(START_OVER)
        kernel.ok(f"{TRUTH}before = installed()\n%load_ext ipy_torchenv")
        try:
            for cell in sequence:
                assert "ipy_torchenv:" not in kernel.run(cell).stderr
                kernel.ok("shown = %torch_env -o -q")
                shown, real = kernel.value("{key: shown[key] for key in truth()}, truth()")
                assert shown == real
        finally:
            kernel.ok("%unload_ext ipy_torchenv")
        assert kernel.value("installed() == before")

    check()
