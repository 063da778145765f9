"""Code written for the CPU gives the same values under `%torch_device`.

Each snippet in `cpu_code/` runs on the CPU and then on the device. Its `result` must agree, and the tensors in
`there`, if it sets that, must be on the device. `[accelerator]` after a title marks what `lazy` cannot show.
"""

import re
from pathlib import Path

import pytest


def snippets():
    for path in sorted(Path(__file__).with_name("cpu_code").glob("*.txt")):
        _, *parts = re.split(r"^=== (.*?)( \[accelerator\])?\n", path.read_text(), flags=re.MULTILINE)
        for title, is_marked, code in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
            yield pytest.param(code, id=title, marks=[pytest.mark.accelerator] * bool(is_marked))


@pytest.mark.parametrize("code", list(snippets()))
def test_it_gives_what_it_gives_on_the_cpu(on_device, code):
    on_device.ok(code)
    on_device.ok("expected = on_cpu(result); del result\n%torch_device $DEVICE")
    on_device.ok(code)
    on_device.ok("assert_same(result, expected)")
    if re.search(r"\bthere\b", code):
        on_device.ok("assert_there(*there)")
    on_device.ok("%torch_device cpu\nassert not torch.overrides._get_current_function_mode_stack()")
