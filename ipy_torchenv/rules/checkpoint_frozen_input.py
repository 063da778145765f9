"""The rule `checkpoint-frozen-input`."""

from __future__ import annotations

from collections.abc import Iterator

from ipy_torchenv.core.wording import quoted
from ipy_torchenv.rules.common.evidence import Diagnosis, Evidence, names
from ipy_torchenv.rules.common.lost_gradients import lost_gradients

SUMMARY = "a reentrant checkpoint gets no input that requires grad, so the layers inside it get no gradient"
EXPLANATION = """
With `use_reentrant=True`, `checkpoint` joins the graph only through its tensor arguments. If these come from data or
from frozen layers, the result has no graph, whatever the parameters inside. `use_reentrant=False` has no such limit.
"""
BAD = """
from torch.utils.checkpoint import checkpoint
block = nn.Linear(4, 1)
loss = checkpoint(block, torch.ones(4), use_reentrant=True).sum()
loss.backward()
"""
GOOD = """
from torch.utils.checkpoint import checkpoint
block = nn.Linear(4, 1)
loss = checkpoint(block, torch.ones(4), use_reentrant=False).sum()
loss.backward()
"""


def diagnose(evidence: Evidence) -> Iterator[Diagnosis]:
    for lost in lost_gradients(evidence):
        if lost.off is None and lost.cut.op.startswith("checkpoint"):
            inside = lost.cut.payload.label
            yield Diagnosis(
                "warning" if lost.severity == "hint" and lost.causes else lost.severity,
                [inside, *names(lost.victims), lost.cut.name],
                f"no checkpoint input requires grad, so {quoted(names(lost.victims)) or f'`{inside}`'} is cut off",
                "pass `use_reentrant=False`",
                lost.cut.site.location,
                lost.consequence.partition(" If that is meant")[0],
                lost.about,
                lost.causes,
            )
