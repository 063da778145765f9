"""The sidebar surveys the models only if their outline has changed, so any change that it shows must alter that."""

import pytest

from ipy_torchenv.panel import tree
from ipy_torchenv.probe.skim import outline
from ipy_torchenv.probe.survey import survey

SETUP = """
import torch, types
from torch import nn
class Net(nn.Module):
    pass
model = Net()
model.body, model.extras = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), [nn.Linear(2, 2)]
model.body[0].table = torch.ones(2)
agent = types.SimpleNamespace(critic=nn.Linear(2, 1))
"""
CHANGES = [
    "model.body[0].to('meta')",
    "model.body[1].eval()",
    "model.body[1].running_mean = torch.ones(3)",
    "model.body[0].bias.requires_grad_(False)",
    "model.body[0].weight.data = torch.ones(2, 2, dtype=torch.float64)",
    "model.body[0].table = model.body[0].table.to('meta')",
    "model.body.append(nn.ReLU())",
    "model.extras[0].half()",
    "model.extras.append(nn.Linear(1, 1))",
    "model.others = vars(model).pop('extras')",
    "Net.shared = nn.Linear(1, 1)",
    "agent.actor = vars(agent).pop('critic')",
    "renamed = globals().pop('model')",
]


class AllOpen(dict):
    def __contains__(self, key):
        return True

    def __missing__(self, key):
        return 50


def before_and_after(change):
    variables, seen = {"__name__": "__main__"}, []
    for source in (SETUP, change):
        exec(source, variables)
        own = {name: value for name, value in variables.items() if name[0] != "_"}
        seen.append((outline(own), tree.models(survey(own, {}, quick=True), AllOpen())))
    return zip(*seen, strict=True)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_shows_alters_the_outline(change):
    outlines, views = before_and_after(change)
    assert views[0] != views[1]
    assert outlines[0] != outlines[1]


def test_training_does_not():
    outlines, _ = before_and_after("loss = model.body(torch.randn(4, 2)).sum()\nloss.backward()\nlosses = [loss]")
    assert outlines[0] == outlines[1]
