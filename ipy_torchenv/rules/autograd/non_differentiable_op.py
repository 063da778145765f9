"""The rule `non-differentiable-op`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.facts import Module, Tensor, bits_of, union
from ipy_torchenv.core.flow import Kind, Value, ancestry_of_all
from ipy_torchenv.core.wording import agree, quoted
from ipy_torchenv.rules.common import cut_wording
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, Need, names
from ipy_torchenv.rules.common.lost_gradients import lost_gradients

SUMMARY = "the loss depends on parameters only through an op that has no gradient, or one that is always zero"
EXPLANATION = """
`argmax`, a comparison, a cast to an integer and `sample()` have no gradient. `round`, `floor` and `sign` have one that
is zero everywhere, so nothing raises and nothing learns.

Such an op is fine in a metric or a target, and in a straight-through estimator, where the gradient has another way.
"""
NEEDS = Need.FORWARD_OPS
BAD = """
model = nn.Linear(4, 3)
guess = model(torch.ones(2, 4)).argmax(dim=1)
loss = (guess - 1.0).abs().mean()
loss.backward()
"""
GOOD = """
model = nn.Linear(4, 3)
scores = model(torch.ones(2, 4))
loss = nn.CrossEntropyLoss()(scores, torch.tensor([1, 1]))
loss.backward()
"""

_REPARAMETERISED = vocabulary.words("Normal MultivariateNormal LogNormal Laplace Independent Beta Gamma Dirichlet")


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    for lost in lost_gradients(evidence):
        if lost.off is None and vocabulary.has_no_gradient(lost.cut):
            yield cut_wording.at_the_cut(lost)
    yield from _zero_gradients(evidence)
    yield from _samples(evidence)


def _zero_gradients(evidence: Evidence) -> Iterator[Diagnosis]:
    losses = [each.loss for each in evidence.current_backwards]
    flat = {value.site: value for value in ancestry_of_all(losses, _carries) if _is_flat(value)}
    fed = union(map(_smooth_reach, losses)) | evidence.history.fed_by_hand if flat else 0
    fed |= union(step.fed or 0 for step in evidence.steps if step.run == evidence.backwards[-1].run) if flat else 0
    for value in flat.values():
        starved = evidence.facts.leaves_in(_smooth_reach(value.inputs[0]) & ~fed)
        if starved and all(leaf.gradient in ("zero", "none", "") for leaf in starved):
            victims = evidence.owners(bits_of(starved))
            if not victims:
                continue
            loss = next(loss for loss in losses if value in loss.ancestry())
            result = next((each.name for each in loss.between(value) if each.bindings), "")
            fed |= bits_of(starved)
            yield Diagnosis(
                "warning",
                [result, *names(victims)],
                f"the gradient of `{value.op}` is zero everywhere, so {quoted(names(victims))} "
                f"{agree(len(victims), 'does', 'do')} not learn",
                f"leave it out of the loss, or let the gradient pass: `x + (x.{value.op}() - x).detach()`",
                value.site.location,
                about=[loss.thing, *starved],
                causes=starved,
            )


def _samples(evidence: Evidence) -> Iterator[Diagnosis]:
    """In a VAE the KL term still feeds the encoder, and hides that the reconstruction does not."""
    found: dict[object, Diagnosis] = {}
    for backward in evidence.current_backwards if evidence.flow.ops("sample") else ():
        behind = list(backward.loss.ancestry(lambda value: not value.dropped and value.op not in vocabulary.METADATA))
        for sample in behind:
            if sample.op != "sample" or sample.context.off or sample.inputs[0].op not in _REPARAMETERISED:
                continue
            on_the_way = backward.loss.between(sample)
            is_scored = any(each.op == "log_prob" and each.inputs[0] is sample.inputs[0] for each in on_the_way)
            is_decoded = any(each.kind is Kind.APPLY and each.inputs[0].reach for each in on_the_way)
            victims = evidence.owners(sample.dropped & backward.loss.reach)
            if victims and is_decoded and not is_scored:
                found[sample.site] = Diagnosis(
                    "warning",
                    [
                        next((each.name for each in on_the_way if each.bindings), ""),
                        sample.inputs[0].name,
                        *names(victims),
                    ],
                    f"`.sample()` has no gradient, so {quoted(names(victims))} learns nothing from what follows it",
                    "use `.rsample()`",
                    sample.site.location,
                    about=[backward.loss.thing, *victims],
                    causes=evidence.facts.leaves_in(sample.dropped),
                )
    yield from found.values()


def _is_flat(value: Value) -> bool:
    return value.kind is Kind.OP and value.op.removesuffix("_") in vocabulary.HAS_ZERO_GRADIENT and bool(value.reach)


def _is_source(value: Value) -> bool:
    is_weight = isinstance(value.thing, Tensor) and value.thing.trainable
    return is_weight or value.is_module or isinstance(value.thing, Module) or not value.inputs


def _carries(value: Value) -> bool:
    return bool(value.reach) and not _is_source(value)


def _smooth_reach(loss: Value) -> int:
    behind = loss.ancestry(lambda value: _carries(value) and not _is_flat(value))
    return union(value.reach for value in behind if _is_source(value))
