"""The keys of `%torch_env` and the spellings of their values."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ipy_torchenv.core.errors import TorchEnvError, unknown


class Key(NamedTuple):
    default: str
    values: tuple[str, ...]
    aliases: Mapping[str, str]
    per_thread: bool = False


def _switch(on: str, off: str) -> dict[str, str]:
    return dict.fromkeys(("on", "true", "yes", "1", "enabled"), on) | dict.fromkeys(
        ("off", "false", "no", "0", "none", "disabled"), off
    )


_HALVES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16"}

KEYS: Mapping[str, Key] = {
    "device": Key("cpu", ("auto", "cpu", "gpu", "cuda", "mps", "xpu", "meta"), {}, per_thread=True),
    "grad": Key(
        "enabled",
        ("enabled", "no_grad", "inference"),
        _switch("enabled", "no_grad") | {"nograd": "no_grad", "inference_mode": "inference"},
        per_thread=True,
    ),
    "dtype": Key(
        "float32",
        ("float32", "float64", "float16", "bfloat16"),
        _HALVES | {"float": "float32", "fp32": "float32", "double": "float64", "fp64": "float64"},
    ),
    "autocast": Key("off", ("off", "bfloat16", "float16"), _switch("bfloat16", "off") | _HALVES, per_thread=True),
    "seed": Key("random", ("random",), {}),
    "deterministic": Key("off", ("off", "on", "warn"), _switch("on", "off") | {"warn_only": "warn"}),
    "matmul": Key("highest", ("highest", "high", "medium"), {"tf32": "high", "ieee": "highest"}),
    "anomaly": Key("off", ("off", "on"), _switch("on", "off")),
}

# Reseeding would take away the reproducibility that the user asked for.
RESET: Mapping[str, str] = {key: KEYS[key].default for key in KEYS if key != "seed"}

_SEEDS = range(-(2**63), 2**64)


def spelled(key: str, value: object) -> str:
    """The one spelling of a value. A device stays as typed, since only torch knows which exist."""
    if key not in KEYS:
        raise unknown("key", key, KEYS)
    text = str(value).strip()
    if key == "device":
        return text
    text = text.strip("\"'").lower().removeprefix("torch.")
    if not text:
        raise TorchEnvError(f"`{key}` needs a value, as in {key}={KEYS[key].values[-1]}")
    if key == "seed" and text != "random":
        return _seed(text)
    text = KEYS[key].aliases.get(text, text)
    if text not in KEYS[key].values:
        raise unknown(f"{key} value", text, KEYS[key].values, also=KEYS[key].aliases)
    return text


def _seed(text: str) -> str:
    try:
        seed = int(text, 16 if text.startswith("0x") else 10)
    except ValueError:
        raise TorchEnvError(f"seed must be a whole number or `random`, not `{text}`") from None
    if seed not in _SEEDS:
        raise TorchEnvError(f"seed {seed} does not fit in 64 bits")
    return str(seed)
