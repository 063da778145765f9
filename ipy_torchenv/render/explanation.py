"""A rule's explanation, for `--explain`."""

from __future__ import annotations

import textwrap

from ipy_torchenv.core.findings import ExplanationData
from ipy_torchenv.render import markup


def text(explanation: ExplanationData) -> str:
    return "\n\n".join(
        [
            f"{explanation.rule}: {explanation.summary}",
            *(textwrap.fill(paragraph, 88, break_on_hyphens=False) for paragraph in explanation.text.split("\n\n")),
            "Bad:\n" + textwrap.indent(explanation.bad, "    "),
            "Good:\n" + textwrap.indent(explanation.good, "    "),
        ]
    )


def html(explanation: ExplanationData) -> str:
    return markup.page(
        markup.line(f"<b>{explanation.rule}</b>: {markup.prose(explanation.summary)}"),
        *(markup.line(markup.prose(part), "margin:6px 0;max-width:50em") for part in explanation.text.split("\n\n")),
        markup.card("error", markup.line("<b>Bad</b>"), markup.code_block(explanation.bad)),
        markup.card("ok", markup.line("<b>Good</b>"), markup.code_block(explanation.good)),
    )
