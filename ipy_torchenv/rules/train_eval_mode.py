"""The rule `train-eval-mode`."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from ipy_torchenv.core.facts import Module, Thing
from ipy_torchenv.core.findings import Location, Severity
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.core.units import Site
from ipy_torchenv.rules.common import layers
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.forward_methods import built_in_forward, forward_methods

SUMMARY = "a model predicts in train mode, or trains in eval mode"
EXPLANATION = """
Dropout and batch norm follow `model.train()` and `model.eval()`, not `no_grad`. Predictions in train mode are noisy,
and change the running statistics. After `model.eval()` for validation, training goes on without dropout until
`model.train()`. `F.dropout` follows neither unless it is given `training=self.training`.

Sampling the same input many times, a frozen part in eval mode and a forward pass that feeds a loss are left alone.
"""
BAD = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
model(torch.ones(4)).sum().backward()
with torch.no_grad():
    prediction = model(torch.ones(4))
"""
GOOD = """
model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5))
model(torch.ones(4)).sum().backward()
model.eval()
with torch.no_grad():
    prediction = model(torch.ones(4))
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    yield from _single_sample(evidence)
    yield from _deaf_dropout(evidence)
    trained_on = {value for each in evidence.backwards for value in each.loss.ancestry()}
    feeding = {each.backwards[-1] for each in evidence.trainings if each.backwards}  # and not, say, an attack's
    sites = {each.call.site for each in feeding.intersection(evidence.current_backwards)}
    losses = [each.loss for each in evidence.current_backwards if each.call.site in sites]
    current = {value for loss in losses for value in loss.ancestry(lambda value: bool(value.reach))}
    switches = evidence.flow.ops("train", "eval")
    calls = [(value, layer) for value in evidence.flow.values if (layer := _sensitive_layer(value))]
    last_run = {_model(layer): value.context.run for value, layer in calls if value not in trained_on}
    found: dict[Thing, Diagnosis] = {}
    for value, layer in calls:
        model, switch = _model(layer), _last_switch(switches, layer, value)
        if model in found or not evidence.is_current(value):
            continue
        if value in current and not value.context.off and switch and _mode_after(switch) == "eval":
            diagnosis = _trains_in_eval_mode(evidence, model, layer, switch)
        elif (
            value not in trained_on and value.context.run == last_run[model] and _in_train_mode(switches, layer, value)
        ):
            diagnosis = _predicts_in_train_mode(evidence, model, layer, value, switch)
        else:
            continue
        if diagnosis:
            found[model] = diagnosis
    yield from found.values()
    yield from _recorded(evidence, {_model(layer) for _, layer in calls})


def _single_sample(evidence: Evidence) -> Iterator[Diagnosis]:
    error = evidence.raised("Expected more than 1 value per channel when training")
    norms = [frame.variables.get("self") for frame in error.frames] if error else []
    layer = next((each for each in reversed(norms) if isinstance(each, Module) and each.mode_matters), None)
    call = evidence.failed_values[-1] if evidence.failed_values else None
    if layer and call and (call.context.off or not call.context.loops):  # in a loop, it is a last batch of one
        found = _noisy(_model(layer), layer, (call.context.model_call or call.site).location)
        detail = "A single sample has no statistics."
        yield found._replace(severity="error", detail=detail, causes=[error, _model(layer)])


def _sensitive_layer(value: Value) -> Module | None:
    called = layers.layer_of(value)
    return next((layer for layer in called.tree if layer.mode_matters and layer.name), None) if called else None


def _model(layer: Module) -> Module:
    return [each for each in layer.lineage() if isinstance(each, Module)][-1]


def _concerns(switch: Value, layer: Module) -> bool:
    """One whose receiver is not known may be for any."""
    receiver = switch.inputs[0].thing if switch.inputs else None
    return bool(switch.inputs) and (receiver is None or layer in receiver.within())


def _last_switch(switches: list[Value], layer: Module, call: Value) -> Value | None:
    return next((each for each in reversed(switches) if each.order < call.order and _concerns(each, layer)), None)


def _mode_after(switch: Value) -> str:
    flag = next(iter([*switch.arguments, *switch.keywords.values()]), None)
    if not isinstance(switch.inputs[0].thing, Module) or (flag and flag.kind is not Kind.CONSTANT):
        return ""
    mode = "train" if switch.op == "train" and (flag is None or flag.payload) else "eval"
    # One side of `if phase == "train":` says nothing. Validation every few epochs does.
    is_one_side = switch.context.conditional and mode == "train"
    return "" if is_one_side else mode


def _in_train_mode(switches: list[Value], layer: Module, call: Value) -> bool:
    switch = _last_switch(switches, layer, call)
    if not any(each.order > call.order and _concerns(each, layer) for each in switches) and not layer.training:
        return False
    return switch is None or _mode_after(switch) == "train"


def _trains_in_eval_mode(evidence: Evidence, model: Module, layer: Module, switch: Value) -> Diagnosis | None:
    receiver = switch.inputs[0].thing
    stepped = [each for each in evidence.trainings if each.bits & model.bits and each.backwards]
    if (
        receiver is not model
        or not stepped
        or not any(each.backwards[-1].call.order > switch.order for each in stepped)
    ):
        return None  # a part that is held fixed, or gradients for the input
    switches = [each for each in evidence.flow.ops("train") if each.inputs and each.inputs[0].thing is model]
    if any(
        each.context.conditional and each.context.loops[:1] == switch.context.loops[:1]
        for each in switches
        if each.context.loops
    ):
        return None
    if model.bits & ~stepped[-1].bits:
        return None  # only a head is trained
    trained_before = any(each.call.order < switch.order and each.loss.reach & model.bits for each in evidence.backwards)
    severity: Severity = "warning" if trained_before and switch.context.loops else "hint"
    found = _trained_in_eval_mode(model, layer, severity, switch.site.location)
    return found._replace(detail="Nothing switches it back after this line.")


def _trained_in_eval_mode(model: Module, layer: Module, severity: Severity, location: Location | None) -> Diagnosis:
    return Diagnosis(
        severity,
        [model.name],
        f"`{model.name}` is trained in eval mode, so `{layer.name}` ({layer.type_name}) does not do its job",
        f"call `{model.name}.train()` before each stretch of training",
        location,
        about=[model, *model.all_parameters],
    )


def _predicts_in_train_mode(
    evidence: Evidence, model: Module, layer: Module, call: Value, switch: Value | None
) -> Diagnosis | None:
    trained = [
        each.call.order for each in evidence.backwards if each.call.order < call.order and each.loss.reach & model.bits
    ]
    loaded = [
        each.order
        for each in evidence.flow.ops("load_state_dict")
        if each.order < call.order and each.inputs[0].thing is model
    ]
    if not (trained or loaded) or (switch and switch.order > max(trained + loaded)):
        return None  # a first try of a new model, or train mode that was asked for
    if not (call.context.off or _is_decided_on(evidence, call)) or _is_sampled(evidence, call):
        return None
    uncalled = [
        each for each in evidence.flow.values if each.kind is Kind.PART and each.op == ".eval" and each.discarded
    ]
    return _noisy(model, layer, (uncalled[-1].site if uncalled else call.context.model_call or call.site).location)


def _noisy(model: Module, layer: Module, location: Location | None) -> Diagnosis:
    harm = "drops values at random" if "Dropout" in layer.type_name else "uses the batch's statistics, and stores them"
    return Diagnosis(
        "hint",
        [model.name],
        f"`{model.name}` predicts in train mode, so `{layer.name}` ({layer.type_name}) {harm}",
        f"call `{model.name}.eval()` first, and `{model.name}.train()` before training goes on",
        location,
        about=[model],
        causes=[model],
    )


def _descendants(evidence: Evidence, call: Value) -> list[Value]:
    found = {call: None}
    for value in evidence.flow.values[call.order :]:
        if any(each in found for each in value.inputs):
            found[value] = None
    return list(found)


def _is_decided_on(evidence: Evidence, call: Value) -> bool:
    """Without `no_grad`, a forward pass may be the start of a training step, unless its graph is dropped."""
    return any(value.dropped for value in _descendants(evidence, call))


def _is_sampled(evidence: Evidence, call: Value) -> bool:
    """Monte Carlo dropout, or a pass that only refreshes the statistics of batch norm."""
    later = _descendants(evidence, call)
    is_unused = any(value.discarded and value.kind is Kind.APPLY for value in later) and bool(call.context.loops)
    return is_unused or any(value.op in ("std", "var") for value in later) or any(map(_repeats, later[:50]))


def _repeats(value: Value) -> bool:
    """Whether it stands in a comprehension over a mere count, as in `[model(x) for _ in range(10)]`."""
    unit = value.site.unit
    return any(
        isinstance(node, ast.ListComp | ast.GeneratorExp)
        and value.site.node in ast.walk(node.elt)
        and not any(getattr(each, "id", "") == ast.unparse(node.generators[0].target) for each in ast.walk(node.elt))
        for node in ast.walk(unit.tree)
    )


def _deaf_dropout(evidence: Evidence) -> Iterator[Diagnosis]:
    built = list(built_in_forward(evidence, lambda name: "Dropout" in name))
    for module, site, spelling in [*_functional_dropouts(evidence), *built]:
        model = _model(module)
        is_evaluated = not module.training or any(
            _concerns(each, module) and each.inputs[0].thing for each in evidence.flow.ops("eval")
        )
        yield Diagnosis(
            "warning" if is_evaluated else "hint",
            [model.name, module.name, f"{module.type_name}.forward"],
            f"`{spelling}` in `{module.type_name}.forward` goes on dropping values after `{model.name}.eval()`",
            "build the layer in `__init__`" if "Dropout" in spelling else "give it `training=self.training`",
            site.location,
            about=[module, model],
        )


def _functional_dropouts(evidence: Evidence) -> Iterator[tuple[Module, Site, str]]:
    for module, unit, method in forward_methods(evidence):
        guarded = {
            inner for node in ast.walk(method) if isinstance(node, ast.If | ast.IfExp) for inner in ast.walk(node)
        }
        for node in ast.walk(method):
            if isinstance(node, ast.Call) and node not in guarded and _ignores_mode(node):
                yield module, Site(unit, node), ast.unparse(node.func)
                break


def _ignores_mode(call: ast.Call) -> bool:
    package, _, name = ast.unparse(call.func).rpartition(".")
    is_dropout = name in ("dropout", "dropout1d", "dropout2d", "dropout3d") and package.endswith(("F", "functional"))
    told = len(call.args) > 2 or any(keyword.arg in ("training", None) for keyword in call.keywords)
    rates = [*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == "p")]
    return is_dropout and not told and not any(getattr(rate, "value", None) == 0 for rate in rates)


def _recorded(evidence: Evidence, replayed: set[Module]) -> Iterator[Diagnosis]:
    """For a model whose calls the source does not show."""
    live = {module.identity: module for module in evidence.facts.of(Module)}
    found: dict[Module, Diagnosis] = {}
    for forward in evidence.recording.forwards:
        layer = live.get(forward.module)
        if layer and layer.mode_matters and (model := _model(layer)) not in replayed:
            was_trained = evidence.recorded_bits(evidence.recording.fed) & model.bits
            location = evidence.locate(forward.code)
            if forward.in_train_mode != layer.training or not was_trained:
                continue  # it has been switched since
            if forward.in_train_mode and not forward.grad_enabled and not forward.trained:
                found.setdefault(model, _noisy(model, layer, location))
            elif not model.training and forward.grad_enabled and forward.trained and was_trained == model.bits:
                found.setdefault(model, _trained_in_eval_mode(model, layer, "hint", location))
    yield from found.values()
