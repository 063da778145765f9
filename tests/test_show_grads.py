"""`%show_grads`. The oracle is `retain_grad()` and a plain backward."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ipy_torchenv
from ipy_torchenv import TorchEnvError

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 1)

    def forward(self, x):
        inner = self.first(x).relu()
        return self.last(inner)

torch.manual_seed(0)
model, x = Net(), torch.randn(16, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
"""
FORWARD = "out_1 = model.first(x)\nout_2 = out_1.relu()\nloss = model.last(out_2).pow(2).mean()\n"


def stack(activation, layers, scale=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(*(each for _ in range(layers) for each in (nn.Linear(8, 8), activation())))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= scale
    model(torch.randn(16, 8)).pow(2).mean().backward()
    return model


def marks(model):
    return [row.mark for row in ipy_torchenv.grads(model).rows]


def test_the_figures_are_those_of_grad():
    model = stack(nn.ReLU, 3)
    model[4].bias.grad[:2] = torch.nan
    rows = ipy_torchenv.grads(model).rows
    assert [row.name for row in rows] == ["model[0]", "model[2]", "model[4]"]
    for row, layer in zip(rows, model[::2], strict=True):
        weights = torch.cat([each.detach().flatten() for each in layer.parameters()])
        grads = torch.cat([each.grad.flatten() for each in layer.parameters()])
        norm = grads.nan_to_num().norm()
        expected = norm, norm / weights.norm(), (grads == 0).float().mean(), grads.isnan().float().mean()
        assert (row.norm, row.ratio, row.zeros, row.nans) == pytest.approx(list(map(float, expected)), rel=1e-5)
    assert [row.mark for row in rows] == ["", "", "not finite"]


def test_vanishing_exploding_missing_and_frozen_are_marked_and_sound_ones_are_not():
    assert marks(stack(nn.Sigmoid, 12))[::11] == ["vanishing", ""]
    assert set(marks(stack(nn.Identity, 12, scale=5))) == {"exploding"}
    model = stack(nn.Tanh, 4)
    for parameter in model.parameters():
        parameter.grad *= 1e-5  # as near a minimum
    assert set(marks(model)) == {""}
    for parameter in model.parameters():
        parameter.grad *= 1e-25  # too small to be squared
    assert set(marks(model)) == {"vanishing"}
    assert all(row.norm for row in ipy_torchenv.grads(model).rows)
    model[0].requires_grad_(False).zero_grad()
    model[2].zero_grad()
    model[4].zero_grad(set_to_none=False)
    model[6].bias.grad = None
    assert marks(model) == ["frozen", "missing", "zero", "missing"]


def test_sparse_half_and_complex_gradients():
    table, half = nn.Embedding(10, 2, sparse=True), torch.full((300,), 200.0, dtype=torch.half, requires_grad=True)
    wave = torch.ones(4, dtype=torch.cfloat, requires_grad=True)
    (table(torch.tensor([1, 1])).sum() + (half.float() * 6e4).sum() + wave.abs().sum()).backward()
    rows = ipy_torchenv.grads(table, half, wave).rows
    assert [row.norm for row in rows] == pytest.approx([8**0.5, 6e4 * 300**0.5, 2], rel=1e-3)
    assert rows[0].zeros == 0.9


def test_many_layers_share_rows_and_a_fault_keeps_its_own():
    model = nn.Sequential(*(nn.Sequential(*(nn.LayerNorm(2) for _ in range(8))) for _ in range(12)))
    for parameter in model.parameters():
        parameter.grad = torch.ones(2)
    model[5][7].bias.grad[0] = torch.inf
    found = ipy_torchenv.grads(model)
    assert len(found.rows) == sum(row.layers for row in found.shown) == 96
    assert [row.name for row in found.shown[4:7]] == ["model[4]", "model[5][0] … [6]", "model[5][7]"]
    assert found.shown[6].mark == "not finite"


def test_bars_have_a_log_scale_and_names_stay_text():
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in ("<b>", "two", "three")})
    for layer, size in zip(model.values(), (1e-4, 1e-2, 1), strict=True):
        layer.weight.grad = torch.full((1, 1), size * 0.999)
    found = ipy_torchenv.grads(model)
    first, second, third = (line.count("█") for line in repr(found).splitlines()[2:5])
    assert second - first == third - second > 0
    assert "&lt;b&gt;" in found._repr_html_()


def test_of_gives_intermediates_and_changes_nothing():
    torch.manual_seed(0)
    block, x = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.randn(8, 4)
    block[0].weight.grad = kept = torch.ones(4, 4)
    early = block[0](x)
    late = checkpoint(block[1:], early, use_reentrant=False)
    late.retain_grad()
    loss = late.pow(3).mean()
    before = [each.clone() for each in (*block.buffers(), kept, torch.get_rng_state())]
    first, second = found = ipy_torchenv.grads(early, late, of=loss)
    assert all(map(torch.equal, before, (*block.buffers(), kept, torch.get_rng_state())))
    assert (late.grad, block[0].bias.grad, early.retains_grad) == (None, None, False)
    assert block[0].weight.grad is kept
    early.retain_grad()
    loss.backward()
    assert torch.equal(first, early.grad)
    assert torch.equal(second, late.grad)
    assert found["early"] is found[0] is dict(found)["early"]


def test_of_refuses_what_it_cannot_do():
    layer, x = nn.Linear(2, 2), torch.ones(2, requires_grad=True)
    hidden = layer(x).exp()
    for loss, words in [
        (hidden, "a loss is one number"),
        (hidden.sum().item(), "before `.item()`"),
        (hidden.sum().detach(), "has no graph"),
        (checkpoint(layer, hidden, use_reentrant=True).sum(), "use_reentrant=True"),
        (hidden.mul_(2).sum(), "changed in place"),
    ]:
        with pytest.raises(TorchEnvError) as refusal:
            ipy_torchenv.grads(x, of=loss)
        assert words in str(refusal.value)
    assert (x.grad, layer.weight.grad) == (None, None)


def test_capturing_in_a_script():
    layer = nn.Linear(2, 2)
    with ipy_torchenv.capture_grads("hidden") as captured:
        hidden = layer(torch.ones(2))
        (3 * hidden).sum().backward()
    assert captured()["hidden"].tolist() == [3, 3]


def test_the_line_magic(kernel):
    kernel.ok(NET)
    assert "No backward has run" in kernel.ok("%show_grads").shown
    made = kernel.ok(FORWARD).number
    assert "add `--of loss`" in kernel.refusal("%show_grads out_1")
    kernel.ok("%nograd")
    kernel.ok("one, two = %show_grads -o out_1, out_2 --of loss\n%nograd off\nout_1.retain_grad()\nloss.backward()")
    assert kernel.value("torch.equal(one, out_1.grad)")
    assert [line.split()[0] for line in kernel.ok("%show_grads").shown.splitlines()[2:]] == [
        "model.first",
        "model.last",
    ]
    advice = kernel.refusal("%show_grads out_2 --of loss")
    assert f"re-run the forward pass (In [{made}], line 3" in advice
    assert "`%%show_grads out_2`" in advice
    assert "backward pass" in kernel.ok("%show_grads?").page


def test_the_cell_magic_captures_the_last_backward_and_changes_no_number(kernel):
    loop = "for _ in range(3):\n    out = model(x)\n    out.pow(2).mean().backward()\n"
    loop += "    opt.step()\n    opt.zero_grad()\n"
    kernel.ok(f"{NET}{loop}expected = model.first.weight.clone()\nbackward = torch.autograd.backward")
    kernel.ok(NET)
    shown = kernel.ok(f"%%show_grads inner, out, model.last, typo\n{loop}").shown.splitlines()
    assert "last of 3 backward passes" in shown[0]
    assert [line.split()[0] for line in shown[2:]] == ["inner", "out", "model.last", "`typo`"]
    assert shown[3].split()[1] == kernel.value("f'{(2 * out / 16).norm():.1e}'")
    assert kernel.value("torch.equal(expected, model.first.weight)")
    assert kernel.value("(torch.autograd.backward is backward, __import__('sys').gettrace(), out.retains_grad)") == (
        *(True, None, False),
    )


def test_the_cell_magic_with_o_in_a_function_and_after_a_failure(kernel):
    kernel.ok(NET + "def step():\n    out = model(x)\n    out.sum().backward()")
    kernel.ok("%%show_grads -o -q out\nstep()")
    assert kernel.value("_['out'].eq(1).all().item()")
    failed = kernel.run("%%show_grads\nstep()\n1 / 0")
    assert (failed.status, len(failed.errors), "model.last" in failed.shown) == ("error", 1, True)
    assert "No `.backward()` ran" in kernel.ok("%%show_grads out\npass").shown
    assert "takes no `--of`" in kernel.refusal("%%show_grads x --of x\nran = True")
    assert not kernel.value("'ran' in dir()")


def test_on_a_device(on_device):
    on_device.ok(f"{NET}{FORWARD}expected = %show_grads -o -q out_1, model --of loss")
    on_device.ok("del out_1, out_2, loss\n%torch_device $DEVICE --move")
    on_device.ok(f"%%show_grads -o -q out_1, model\n{FORWARD}loss.backward()")
    found, expected = on_device.value("[[row.norm for row in each.rows] for each in (_, expected)]")
    assert found == pytest.approx(expected, rel=1e-3)
