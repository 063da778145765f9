"""The rule `backward-twice`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core.facts import Raised, Thing
from ipy_torchenv.core.failures import Failure
from ipy_torchenv.core.findings import Location
from ipy_torchenv.core.flow import Kind, Value
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence
from ipy_torchenv.rules.common.shared_graph import Shared, find_shared, graph_behind, uses_weights

SUMMARY = "backward runs through a graph that an earlier backward has freed"
EXPLANATION = """
Backward frees the tensors that the graph saved for it, so each backward needs a forward pass of its own. A second one
meets the old graph when a cell is run again without its forward pass, when a tensor such as a recurrent state is
carried from one step to the next, or when two losses share a part.

torch's message suggests `retain_graph=True`. That is right only for two backward passes over one forward pass, with no
optimizer step in between. Otherwise it hides the cause, and the graph grows with every step.
"""
BAD = """
rnn = nn.GRUCell(4, 4)
hidden = torch.zeros(4)
for x in torch.ones(3, 4):
    hidden = rnn(x, hidden)
    hidden.sum().backward()
"""
GOOD = """
rnn = nn.GRUCell(4, 4)
hidden = torch.zeros(4)
for x in torch.ones(3, 4):
    hidden = rnn(x, hidden.detach())
    hidden.sum().backward()
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    error = evidence.raised(Failure.SECOND_BACKWARD)
    failed = evidence.failed_backward if error else None
    freeing = [each for each in evidence.backwards if not each.retains_graph and each is not failed]
    if error:
        shared = failed and find_shared(failed.loss, freeing)
        loss = failed.loss.thing if failed else None
        if shared:
            yield _explained(evidence, shared, loss, evidence.error_location, error)
        else:
            yield _unexplained(failed.loss.label if failed else "backward", loss, evidence.error_location, error)
    for _, tensor in evidence.asked_tensors():
        value = evidence.value_of(tensor)
        is_doomed = value and tensor.graph and tensor.graph.freed and _awaits_backward(evidence, value)
        if value and is_doomed and (shared := find_shared(value, freeing)):
            yield _explained(evidence, shared, tensor, None, None)


def _awaits_backward(evidence: Evidence, loss: Value) -> bool:
    """Whether it holds a forward pass that no backward has seen, unlike a used loss or a sum of those for the log."""
    return any(uses_weights(value) and value not in evidence.trained_on for value in graph_behind(loss))


def _explained(
    evidence: Evidence, shared: Shared, loss: Thing | None, here: Location | None, error: Raised | None
) -> Diagnosis:
    name, first = shared.name, shared.earlier.location
    location, detail = shared.site.location, f"The backward at {first} has freed that graph."
    if shared.how == "same loss":
        message = f"backward has already run on `{name}`, and freed its graph"
        fix = f"compute `{name}` again before each `backward()`, in the same cell and loop"
        location, detail = here, f"`{name}` was computed once, at {shared.site.location}."
    elif shared.how == "carried" and (kept_in := _list_of(evidence, shared.value)):
        name = kept_in.label
        message = f"`{name}` still holds results from before the last backward"
        fix = f"{name}.clear()  # after each backward"
    elif shared.how == "carried":
        message = f"`{name}` carries the graph of one step into the next"
        fix = _letting_go(name, shared.value)
    elif shared.how == "computed once":
        message = f"`{name}` is computed once, but more than one backward runs through it"
        fix = f"compute `{name}` anew for each step, or use `{name}.detach()` if what made it should not learn"
    else:
        message = f"two losses share the graph of `{name}`, and each has its own backward"
        fix = f"add the losses and run one backward, or give `{name}.detach()` to the loss that should not train it"
        if not shared.earlier.accumulates:
            fix = "give this call `create_graph=True` if its result enters the loss, or else `retain_graph=True`"
        location, detail = first, f"This backward frees the graph of `{name}`, which the next one needs."
    about = [loss, shared.value.thing, *evidence.facts.leaves_in(shared.value.reach)]
    return Diagnosis("error", [name], message, fix, location, detail, about, [error, loss])


def _letting_go(name: str, carried: Value) -> str:
    if carried.op == "add" and any(source.name == carried.name for source in carried.inputs):
        return f"start `{name}` afresh after each backward"
    layers = [each.inputs[0].thing for each in carried.inputs if each.kind is Kind.APPLY and each.inputs[0].thing]
    is_pair = carried.items or any(layer and layer.type_name == "LSTM" for layer in layers)
    detached = f"tuple(part.detach() for part in {name})" if is_pair else f"{name}.detach()"
    return f"{name} = {detached}  # before each step"


def _list_of(evidence: Evidence, value: Value) -> Value | None:
    holders = (
        each for each in evidence.flow.values if each.bindings and not each.exact and value in (each.items or [])
    )
    return next((holder for holder in holders if holder.order < value.order), None)


def _unexplained(name: str, loss: Thing | None, here: Location | None, error: Raised | None) -> Diagnosis:
    return Diagnosis(
        "error",
        [name],
        f"`{name}` leads into a graph that an earlier backward has freed",
        "run the whole forward pass again before each backward, and `.detach()` what is kept from an earlier one",
        here,
        "The source does not show which tensor links the two.",
        about=[loss],
        causes=[error, loss],
    )
