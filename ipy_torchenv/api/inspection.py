"""Look at models, graphs and the last error. Nothing here changes them."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import TYPE_CHECKING

from ipy_torchenv.api import namespace, notebook, records
from ipy_torchenv.api.results import Chain, Explanation, Placement, Report
from ipy_torchenv.core import vocabulary
from ipy_torchenv.core.errors import CheckFailed, message_of, unknown
from ipy_torchenv.core.facts import Code, Facts, Module, Optimizer, Tensor
from ipy_torchenv.core.flow import Flow
from ipy_torchenv.core.garbage import without_collections
from ipy_torchenv.render import memory as render_memory
from ipy_torchenv.state import torch_import

if TYPE_CHECKING:
    from ipy_torchenv.api.notebook import Notebook
    from ipy_torchenv.core.findings import Finding, Location
    from ipy_torchenv.core.trace import Drawing
    from ipy_torchenv.rules.common.evidence import Evidence


def check(*objects: object, ignore: str | Iterable[str] = (), strict: bool = False, **named: object) -> Report:
    """Diagnose these tensors, models and optimizers, or with none given, all that the caller can see.

    `check(loss, model=model)` reports under the keyword, or else under the caller's name for the object. `ignore`
    names rules to leave out. With `strict`, a warning or an error raises `CheckFailed`.
    """
    caller = sys._getframe(1)
    ignored = rule_names([ignore] if isinstance(ignore, str) else ignore)
    report = check_named(namespace.with_names(objects, caller) | named, ignored, caller)
    if strict:
        require_clean(report)
    return report


def params(*objects: object, **named: object) -> Placement:
    """Where the parameters, buffers and optimizer state of these models are, or of all that the caller can see."""
    caller = sys._getframe(1)
    return params_named(namespace.with_names(objects, caller) | named, caller)


def why_grad(subject: object, /, *, of: object = None) -> Chain:
    """Why this tensor or layer does or does not learn from the loss `of`, or else from the last backward."""
    caller = sys._getframe(1)
    asked = namespace.with_names([subject] if of is None else [subject, of], caller)
    name, *loss = asked
    return why_grad_named(asked, name, None if of is None else (loss or [name])[0], caller)


def explain(rule: str) -> Explanation:
    """What a rule detects, with a bad and a good example."""
    from ipy_torchenv.rules import RULES

    name = _rule_name(rule)
    found = RULES[name]
    paragraphs = (" ".join(paragraph.split()) for paragraph in found.EXPLANATION.strip().split("\n\n"))
    return Explanation(name, found.SUMMARY, "\n\n".join(paragraphs), found.BAD.strip(), found.GOOD.strip())


def check_named(
    asked: Mapping[str, object], ignored: Iterable[str] = (), caller: FrameType | None = None, *, unasked: bool = False
) -> Report:
    if not torch_import.is_imported():
        namespace.refuse_all(asked)
        return Report()
    from ipy_torchenv.rules import reporting

    with without_collections():
        report = Report(**vars(reporting.report(gather(asked, caller, quick=unasked), set(ignored))))
    if notebook.current and not unasked:
        notebook.current.note_check(report)
    return report


def why_grad_named(asked: Mapping[str, object], name: str, loss: str | None, caller: FrameType | None = None) -> Chain:
    if not torch_import.is_imported():
        namespace.refuse_all(asked)
    from ipy_torchenv.rules import reporting
    from ipy_torchenv.rules.why_grad import chain

    evidence = gather(asked, caller)
    links, failing = chain(evidence, name, loss)
    return Chain(name, links.loss, links.links, reporting.concerning(evidence, failing)[:2] if links.broken else ())


def about_the_error(error: BaseException, ignored: Iterable[str]) -> tuple[list[Finding], tuple[str, ...]]:
    """The findings that explain the last error, and notes on it."""
    if vocabulary.OUT_OF_MEMORY.search(message_of(error)):
        from ipy_torchenv.api.devices import memory_seen_by

        return [], render_memory.after_running_out(memory_seen_by(None, free=False))
    report = check_named({}, ignored, unasked=True)
    return list(report.explaining), report.notes


def where_made(asked: Mapping[str, object], caller: FrameType | None) -> Location | None:
    """The line that computed the one tensor in `asked`."""
    evidence = gather(asked, caller)
    value = evidence.value_of(*evidence.facts.asked.values())
    return value.bindings[0].site.location if value and value.bindings else None


def gather(
    asked: Mapping[str, object], caller: FrameType | None, *, quick: bool = False, drawing: Drawing | None = None
) -> Evidence:
    from ipy_torchenv.probe.survey import survey
    from ipy_torchenv.rules.common.evidence import Evidence
    from ipy_torchenv.source.linking import link

    with without_collections():
        flow, error = _history(caller)
    current = notebook.current
    outputs = current.caches.outputs() if current and not quick else {}
    variables, incidental = namespace.variables(caller), flow.loop_variables()
    facts = survey(variables, asked, incidental=incidental, error=error, outputs=outputs, quick=quick, drawing=drawing)
    _require_torch_objects(asked, facts)
    link(flow, facts)
    evidence = Evidence(facts, flow, seen_to_step=current.stepped_optimizers() if current else {})
    last_training = evidence.backwards[-1].call.context.run if evidence.backwards else 0
    is_rebuilt = evidence.backwards and evidence.backwards[-1] not in evidence.current_backwards
    if not is_rebuilt and (recording := records.latest(last_training)):
        evidence.recording = recording
    return evidence


def params_named(asked: Mapping[str, object], caller: FrameType | None = None) -> Placement:
    if not torch_import.is_imported():
        namespace.refuse_all(asked)
        return Placement()
    from ipy_torchenv.probe import outline
    from ipy_torchenv.probe.placement import placements

    with outline.of_everything(namespace.variables(caller), asked, namespace.loop_variables()) as seen:
        _require_torch_objects(asked, seen.facts)
        models, skipped = placements(seen)
    return Placement(tuple(models), (*seen.facts.skipped, *skipped))


def rule_names(lists: Iterable[str]) -> list[str]:
    """`["graph-cut,stale_optimizer"]` gives both rules."""
    return [_rule_name(word) for words in lists for word in re.findall(r"[^\s,]+", words)]


def require_clean(report: Report, *, brief: bool = False) -> None:
    serious = [finding for finding in report.findings if finding.severity != "hint"]
    if serious:
        labels = ", ".join(f"{finding.severity}[{finding.rule}]" for finding in serious)
        raise CheckFailed(labels if brief else f"{labels}\n\n{report!r}")


def _rule_name(word: str) -> str:
    from ipy_torchenv.rules import RULES

    name = word.strip("\"'[]").lower().replace("_", "-")
    if name not in RULES:
        raise unknown("rule", word, sorted(RULES))
    return name


def _history(caller: FrameType | None) -> tuple[Flow, BaseException | None]:
    """What the source says has happened, and the last error if it is still current."""
    from ipy_torchenv.source.replay import replay_script

    if notebook.current is not None:
        return _notebook_history(notebook.current)
    if caller is None:
        return Flow(), None
    return replay_script(Code(caller.f_code.co_filename, "", caller.f_lineno, caller.f_code.co_name)), None


def _notebook_history(current: Notebook) -> tuple[Flow, BaseException | None]:
    from ipy_torchenv.probe.error import trail
    from ipy_torchenv.source.replay import failed_cell, replay_cells

    cells = [*current.finished_cells(), *filter(None, [current.running_cell()])]
    error = current.last_error()
    failed = None if error is None else failed_cell(cells, error, current.to_python)
    if error is None or failed is None or isinstance(error, KeyboardInterrupt):
        return replay_cells(cells, current.to_python), None
    return replay_cells(cells, current.to_python, failed, trail(error)), error


def _require_torch_objects(asked: Mapping[str, object], facts: Facts) -> None:
    def holds_any(name: str) -> bool:
        return name in facts.asked and any(
            isinstance(t, Tensor | Module | Optimizer) for t in facts.asked[name].within()
        )

    namespace.refuse_all({name: value for name, value in asked.items() if not holds_any(name)})
