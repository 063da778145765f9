"""The parameters that belong beside a graph, and that it does not reach."""

from __future__ import annotations

from ipy_torchenv.core.facts import Module, Tensor, Thing, bits_of, hidden_in, union
from ipy_torchenv.rules.common.evidence import Evidence
from ipy_torchenv.rules.common.whole_layers import whole_layers


def unreached_and_frozen(
    evidence: Evidence, leaves: list[Tensor], scope: set[Thing]
) -> tuple[list[Thing], list[Thing]]:
    """Of the models that went into it or share an optimizer with it, as whole layers where they are whole."""
    reached = bits_of(leaves)
    near = bits_of(each for each in scope if isinstance(each, Tensor))
    near |= union(optimizer.bits for optimizer in evidence.optimizers_of(reached))
    models = [model for model in evidence.facts.models if model in scope or _bits_with_hidden(model) & (reached | near)]
    near |= union(map(_bits_with_hidden, models))
    frozen = [each for model in models for each in model.all_parameters if not each.requires_grad]
    return evidence.owners(near & ~reached), whole_layers(frozen, lambda each: not each.requires_grad)


def _bits_with_hidden(model: Module) -> int:
    return model.bits | union(hidden.bits for module in model.tree for hidden in hidden_in(module))
