"""Follows the links that must all hold for a tensor or a layer to learn, up to the first that is broken."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core.chain import ChainData, Link
from ipy_torchenv.core.errors import TorchEnvError
from ipy_torchenv.core.facts import Module, Optimizer, Tensor, bits_of, union
from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common import freezing, updates
from ipy_torchenv.rules.common.evidence import Evidence, names
from ipy_torchenv.rules.common.whole_layers import covering


def chain(evidence: Evidence, name: str, loss: str | None) -> tuple[ChainData, list[Tensor]]:
    """Also the tensors at which it breaks."""
    walk = _Walk(evidence, name, loss)
    links = []
    for link in walk.links():
        links.append(link)
        if link.holds is False:
            break
    return ChainData(name, walk.loss_name, tuple(links)), walk.failing


class _Walk:
    def __init__(self, evidence: Evidence, name: str, loss: str | None) -> None:
        self._evidence = evidence
        self._subject = evidence.facts.asked[name]
        inside = [each for each in self._subject.within() if isinstance(each, Tensor)]
        is_one = isinstance(self._subject, Tensor)
        self._tensors = [each for each in inside if is_one or each.is_parameter or each.requires_grad]
        if isinstance(self._subject, Optimizer):
            self._tensors = self._subject.parameters
        if not self._tensors:
            raise TorchEnvError(f"`{name}` has no parameters, so there is nothing in it to learn")
        self._name = name
        self.failing: list[Tensor] = []
        self._loss = evidence.facts.asked[loss] if loss else None
        self.loss_name = loss or next((each.loss.label for each in evidence.current_backwards), None)
        if loss and not isinstance(self._loss, Tensor):
            raise TorchEnvError(f"`--of` takes the loss as a tensor, and `{loss}` is none")

    def links(self) -> Iterator[Link]:
        yield self._requires_grad()
        yield self._link(
            "is a leaf",
            [each for each in self._tensors if not each.is_leaf],
            "computed from other tensors, so backward keeps no gradient for it",
            "make it a leaf with `nn.Parameter(...)`, or call `.retain_grad()` before backward to look at its gradient",
        )
        yield self._registered()
        yield self._reached()
        yield self._gradient()
        yield self._optimised()

    def _link(self, question: str, failing: list[Tensor], reason: str, fix: str, otherwise: str = "") -> Link:
        self.failing = failing
        if not failing:
            return Link(question, True, otherwise)
        whole = len(failing) == len(self._tensors)
        who = f"`{self._name}`" if whole else quoted(names(covering(failing)))
        return Link(question, False, f"{who}: {reason}", fix)

    def _requires_grad(self) -> Link:
        frozen = [each for each in self._tensors if not each.requires_grad]
        place = freezing.frozen_at(self._evidence, frozen)
        is_weight = bool(frozen) and frozen[0].is_parameter
        reason = f"frozen at {place}" if place else "frozen" if is_weight else "has no graph, and is no parameter"
        fix = "unfreeze it with `.requires_grad_(True)`" if is_weight else "to train it, make it an `nn.Parameter`"
        return self._link("requires grad", frozen, reason, fix)

    def _registered(self) -> Link:
        models = self._evidence.facts.models
        owned = {tensor for model in models for tensor in model.all_parameters}
        holders = {each: model for model in models for each in set(model.within()) - set(model.all_parameters)}
        strays = [each for each in self._tensors if each in holders]
        if isinstance(self._subject, Module):
            owned |= set(self._subject.all_parameters)
        if not strays and owned.isdisjoint(self._tensors):
            return Link("is registered", None, "it belongs to no model, and need not")
        strays = [each for each in strays if not each.bit & self._evidence.facts.optimised]
        reason = f"missing from `{holders[strays[0]].name}.parameters()`" if strays else ""
        return self._link("is registered", strays, reason, "use `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`")

    def _reached(self) -> Link:
        question = f"is reached from `{self.loss_name}`" if self.loss_name else "is reached from the loss"
        loss, backwards = self._loss, self._evidence.current_backwards
        if loss is None and len({each.loss.site for each in backwards}) == 1:
            loss = backwards[0].loss.thing
        if isinstance(loss, Tensor):
            reach = loss.graph.reach if loss.graph else loss.bit
        elif all(each.has_grad for each in self._tensors) and not backwards:
            return Link(question, True, "it has a gradient")
        elif backwards:
            reach = union(each.loss.reach for each in backwards)
        else:
            return Link(question, None, "no backward has run; name the loss with `--of`")
        reason = "the graph does not lead there" if reach else f"`{self.loss_name}` has no graph"
        fix = "use it in the forward pass, with gradients on and no `.detach()`, `.item()` or `.data` after it"
        return self._link(question, [each for each in self._tensors if not each.bit & reach], reason, fix)

    def _gradient(self) -> Link:
        question, evidence = "got a gradient", self._evidence
        for state, reason, fix in (
            ("nan", "it is NaN", "run the training cell under `%%check_graph`, which finds the first NaN"),
            ("inf", "it is infinite", "run the training cell under `%%check_graph`, which finds the op"),
        ):
            if failing := [each for each in self._tensors if each.gradient == state]:
                return self._link(question, failing, reason, fix)
        ran = [each.call.order for each in evidence.backwards if each.loss.reach & bits_of(self._tensors)]
        cleared = [each.order for each in evidence.flow.ops("zero_grad", "clear_grad", "zero_")]
        was_stepped = any(optimizer.state.get(self._tensors[0]) for optimizer in evidence.facts.of(Optimizer))
        is_empty = all(each.gradient in ("none", "zero") for each in self._tensors)
        if is_empty and (max(cleared, default=0) > max(ran) if ran else was_stepped):
            return Link(question, None, "the gradients have been cleared since the last backward")
        if missing := [each for each in self._tensors if not each.has_grad]:
            return self._link(question, missing, "`.grad` is None", f"run `{self.loss_name or 'loss'}.backward()`")
        zero = [each for each in self._tensors if each.gradient == "zero"]
        fix = "look for `round` or `sign`, a dead ReLU, a saturated activation, or a factor that is zero"
        return self._link(question, zero, "it is zero everywhere", fix)

    def _optimised(self) -> Link:
        question, evidence = "is in an optimizer that steps", self._evidence
        bits = bits_of(self._tensors)
        changes = [each for each in updates.all_of(evidence) if each.bits & bits]
        holders = evidence.optimizers_of(bits)
        held = union(each.bits for each in holders) | union(each.bits for each in changes)
        if outside := [each for each in self._tensors if not each.bit & held]:
            others = quoted(names(evidence.facts.of(Optimizer)))
            reason = f"not in {others}" if others else "there is no optimizer"
            return self._link(question, outside, reason, "make the optimizer from these parameters")
        if not holders:
            return Link(question, True, f"updated at {changes[-1].call.site.location}")
        stepping = [each for each in holders if evidence.has_stepped(each)]
        if not stepping:
            step = f"`{holders[0].name}.step()`"
            return self._link(
                question, self._tensors, f"{step} has not been seen to run", f"call {step} after backward"
            )
        rates = {tensor: max(each.rates.get(tensor, -1) for each in stepping) for tensor in self._tensors}
        known = sorted({rate for rate in rates.values() if rate > 0})
        told = (
            f"{quoted(names(stepping))}"
            + f", learning rate {' to '.join(f'{rate:g}' for rate in dict.fromkeys([*known[:1], *known[-1:]]))}"
            * bool(known)
        )
        still = [tensor for tensor, rate in rates.items() if rate == 0]
        reason = f"the learning rate in {quoted(names(stepping))} is 0"
        return self._link(question, still, reason, "set it above zero, and check the scheduler", told)
