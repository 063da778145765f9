"""Folding only saves time: the table and the sidebar show what they would if every module were opened."""

import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from ipy_torchenv.core.facts import Module
from ipy_torchenv.panel import tree
from ipy_torchenv.probe import outline
from ipy_torchenv.probe.census import Census
from ipy_torchenv.probe.placement import placements


class Special(nn.Parameter):
    pass


class Block(nn.Module):
    def __init__(self, *parts):
        super().__init__()
        for number, part in enumerate(parts):
            self.add_module(f"part{number}", part)


LAYERS = [lambda: nn.Linear(2, 3), lambda: nn.Conv1d(1, 2, 3, bias=False), lambda: nn.BatchNorm1d(5), nn.ReLU]
HOLDERS = [
    Block,
    nn.Sequential,
    lambda *parts: nn.ModuleDict({f"key {number}": part for number, part in enumerate(parts)}),
]
LAYOUTS = st.recursive(
    st.integers(0, len(LAYERS) - 1),
    lambda inner: st.tuples(st.integers(0, len(HOLDERS) - 1), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=12,
)


def build(layout):
    return LAYERS[layout]() if type(layout) is int else HOLDERS[layout[0]](*map(build, layout[1]))


def weight_of(module):
    return next(module.parameters(), nn.Parameter(torch.ones(7)))


def train(variables, module):
    parameters = [*module.parameters(), weight_of(variables["model"])]
    variables["opt"] = torch.optim.Adam(dict.fromkeys(parameters))
    for each in parameters:
        variables["opt"].state[each] = {"step": torch.ones(()), "exp_avg": torch.zeros(each.shape)}


CHANGES = {
    "move": lambda variables, one, other: one.to("meta"),
    "halve": lambda variables, one, other: one.half(),
    "freeze": lambda variables, one, other: one.requires_grad_(False),
    "freeze one": lambda variables, one, other: weight_of(one).requires_grad_(False),
    "eval": lambda variables, one, other: one.eval(),
    "tie": lambda variables, one, other: one.register_parameter("tied", weight_of(other)),
    "share": lambda variables, one, other: one in other.modules() or one.add_module("shared", other),
    "hide": lambda variables, one, other: setattr(one, "hidden", [Block(nn.Linear(1, 1), nn.BatchNorm1d(2))]),
    "refer": lambda variables, one, other: setattr(one, "owner", types.SimpleNamespace(part=other)),
    "cache": lambda variables, one, other: setattr(one, "table", torch.ones(11)),
    "configure": lambda variables, one, other: setattr(one, "config", {"sizes": [1, 2], "act": torch.relu}),
    "subclass": lambda variables, one, other: one.register_parameter("special", Special(torch.ones(13))),
    "lazy": lambda variables, one, other: one.add_module("lazy", nn.LazyLinear(2)),
    "empty slot": lambda variables, one, other: one.register_module("nothing", None),
    "name a part": lambda variables, one, other: variables.update(part=one),
    "name a weight": lambda variables, one, other: variables.update(weights=[weight_of(one)]),
    "wrap": lambda variables, one, other: variables.update(wrapper=Block(one, nn.Linear(1, 1))),
    "train": lambda variables, one, other: train(variables, one),
}


class AllOpen(dict):
    def __contains__(self, key):
        self[key] = 50
        return len(self) < 100  # a part may lead back to its owner


def views(variables):
    found = []
    for asked in ({}, *({name: value} for name, value in variables.items())):
        with outline.of_everything(variables, asked, ()) as seen:
            found.append(placements(seen))
    with outline.of_models(variables, ()) as seen:
        return found, tree.models(seen, AllOpen())


@settings(max_examples=150, deadline=None, derandomize=True)
@given(LAYOUTS, st.lists(st.tuples(st.sampled_from([*CHANGES]), st.integers(0, 99), st.integers(0, 99)), max_size=4))
def test_a_random_model_looks_the_same_folded(layout, changes):
    variables = {"model": Block(build(layout), build(layout))}
    parts = list(variables["model"].modules())
    for change, one, other in sorted(changes, key=lambda each: each[0] == "lazy"):
        CHANGES[change](variables, parts[one % len(parts)], parts[other % len(parts)])
    folded = views(variables)
    with mock.patch.object(Census, "enter", return_value=False):
        assert folded == views(variables)


@pytest.mark.parametrize(("change", "facts"), [("eval", 1), ("configure", 1), ("train", 1), ("cache", 1 + 20 + 10)])
def test_only_the_way_to_something_odd_is_opened(change, facts):
    variables = {"model": nn.Sequential(*(Block(*(nn.Linear(2, 2) for _ in range(10))) for _ in range(20)))}
    CHANGES[change](variables, variables["model"][3].part5, None)
    with outline.of_everything(variables, {}, ()) as seen:
        assert len(seen.facts.of(Module)) == facts
        (table,), _ = placements(seen)
    assert table.totals[0].elements == sum(each.numel() for each in variables["model"].parameters())


def test_a_view_keeps_nothing_alive():
    variables = {"model": Block(nn.Linear(2, 2), nn.Linear(2, 2).eval())}
    watched = weakref.ref(variables["model"].part0.weight)
    gc.disable()
    try:
        kept = views(variables)
        variables.clear()
        assert kept
        assert watched() is None
    finally:
        gc.enable()
