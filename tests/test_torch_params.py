"""`%torch_params`, with torch's own counts as the oracle."""

import json
import textwrap

import pytest
import torch
from torch import nn

import ipy_torchenv


def totals(model):
    return {(group.kind, group.device, group.dtype): group for group in model.totals}


def test_counts_and_bytes_equal_torchs():
    model = nn.Sequential(nn.Embedding(50, 8), nn.BatchNorm1d(8), nn.Linear(8, 50))
    model[2].weight = model[0].weight
    model[1].requires_grad_(False)
    opt = torch.optim.Adam(model.parameters())
    model(torch.arange(4)).sum().backward()
    opt.step()
    found = totals(ipy_torchenv.params(model)["model"])
    expected = {
        ("trainable", "cpu", "float32"): [p for p in model.parameters() if p.requires_grad],
        ("frozen", "cpu", "float32"): [p for p in model.parameters() if not p.requires_grad],
        ("buffers", "cpu", "float32"): [b for b in model.buffers() if b.is_floating_point()],
        ("buffers", "cpu", "int64"): [b for b in model.buffers() if not b.is_floating_point()],
        ("opt state", "cpu", "float32"): [t for state in opt.state.values() for t in state.values()],
    }
    assert {key: (group.tensors, group.elements, group.nbytes) for key, group in found.items()} == {
        key: (len(tensors), sum(t.numel() for t in tensors), sum(t.nbytes for t in tensors))
        for key, tensors in expected.items()
    }


def test_a_uniform_model_is_not_opened():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 12).eval()
    (shown,) = ipy_torchenv.params(model).models
    assert (shown.mode, shown.rows, len(shown.totals)) == ("eval", (), 1)


def test_what_is_elsewhere_stands_out_and_the_rest_folds(kernel):
    kernel.ok(
        textwrap.dedent("""
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(12))
                    self.heads = {"age": nn.Linear(4, 1)}
                    self.mask = torch.ones(4)
            model = Net().to("meta")
            model.blocks[11].requires_grad_(False).eval()
        """)
    )
    assert kernel.ok("%torch_params").shown == textwrap.dedent("""\
        `model` (Net): on meta and cpu, train and eval mode
          kind          device  dtype    tensors  values  bytes
          trainable     meta    float32       22     220  880 B
          frozen        meta    float32        2      20   80 B
          unregistered  cpu     float32        2       5   20 B  <- not on meta
          attributes    cpu     float32        1       4   16 B  <- not on meta

          part                               kind          device  dtype    tensors  values  bytes
          model.blocks (ModuleList)
            model.blocks[0…10] (Linear ×11)  trainable     meta    float32       22     220  880 B
            model.blocks[11] (Linear)        frozen        meta    float32        2      20   80 B  <- eval mode
          model.heads (dict)                 unregistered  cpu     float32        2       5   20 B  <- not on meta
          model.mask                         attributes    cpu     float32        1       4   16 B  <- not on meta""")


def test_optimizer_state_left_behind_stands_out():
    model = nn.Linear(2, 2, device="meta")
    opt = torch.optim.Adam(model.parameters())
    opt.state[model.weight] = {"step": torch.tensor(1.0), "exp_avg": torch.ones(2, 2, device="meta")}
    assert not any(group.misplaced for group in ipy_torchenv.params(model)["model"].totals)
    opt.state[model.weight]["exp_avg"] = torch.ones(2, 2)
    assert totals(ipy_torchenv.params(model)["model"])["opt state", "cpu", "float32"].misplaced


def test_loose_tensors_and_those_that_only_an_optimizer_holds(kernel):
    kernel.ok("w = torch.ones(3, requires_grad=True)\nx = torch.ones(9)\nmodel = nn.Linear(1, 1)")
    kernel.ok("opt = torch.optim.SGD(model.parameters())\nmodel = nn.Linear(1, 1)\nfor p in model.parameters(): pass")
    kernel.ok("shown = %torch_params -o -q")
    assert kernel.value("[(m.name, [row.name for row in m.rows]) for m in shown.models]") == [
        ("model", []),
        ("tensors outside any model", ["w"]),
        ("parameters that only `opt` still holds", []),
    ]


def test_nothing_to_show_is_said(kernel):
    assert kernel.ok("%torch_params").shown == "There is no model or trainable tensor to show."


def test_the_dict_is_plain_json():
    data = ipy_torchenv.params(model=nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).double())).to_dict()
    assert json.loads(json.dumps(data)) == data
    assert [row["name"] for row in data["models"][0]["rows"]] == ["model[0]", "model[1]"]


@pytest.mark.parametrize(
    ("cells", "name"),
    [
        (["for net in nets.values(): pass"], 'nets["a"]'),
        (["%%time\nfor (key,\n     net) in nets.items(): pass"], 'nets["a"]'),
        (["for net in nets.values(): pass", "net = nets['a']"], "net"),
        (["net = nets['a']", "def count():\n    for net in nets: pass", "print([net for net in nets])"], "net"),
    ],
)
def test_a_loop_variable_names_nothing_here_as_in_a_check(kernel, cells, name):
    kernel.ok("nets = {'a': nn.Linear(2, 1)}\nloss = nets['a'](torch.ones(2))")
    for cell in cells:
        kernel.ok(cell)
        kernel.ok("placed = %torch_params -o -q")
    assert kernel.value("placed.models[0].name") == name
    assert kernel.report("loss")["tensors"][0]["owners"][0]["owner"] == name
