"""Device names as people type them."""

from __future__ import annotations

import re

_CONSTRUCTOR = re.compile(
    r"""(?:torch\.)?device\(\s*(?:type\s*=\s*)?["']?([\w:]+)["']?\s*(?:,\s*(?:index\s*=\s*)?(\d+)\s*)?\)"""
)
PLAIN = "--plain"  # among the names, it asks for torch's own default device

_ALIASES = {"rocm": "cuda", "metal": "mps", "best": "auto"}


def preferences(text: str) -> list[str]:
    """`mps, "CUDA:0" torch.device("cpu")` gives `["mps", "cuda:0", "cpu"]`."""
    text = _CONSTRUCTOR.sub(lambda found: ":".join(filter(None, found.groups())), text)
    words = re.findall(r"""[^\s,"'()\[\]]+""", re.sub(r"\s*:\s*", ":", text))
    return [_normal(word.lower()) for word in words]


def _normal(word: str) -> str:
    kind, colon, index = word.partition(":")
    return _ALIASES.get(kind, kind) + colon + index
