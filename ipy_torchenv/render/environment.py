"""The table of `%torch_env`."""

from __future__ import annotations

from ipy_torchenv.core.environment import EnvironmentData, Setting
from ipy_torchenv.core.keys import KEYS
from ipy_torchenv.render import markup

_HEAD = ("key", "value", "last changed")


def text(environment: EnvironmentData) -> str:
    rows = [(setting.key, setting.value, setting.origin) for setting in environment.settings]
    return "\n".join([*markup.text_table([_HEAD, *rows]), *(f"note: {note}" for note in environment.notes)])


def html(environment: EnvironmentData) -> str:
    rows = [(setting.key, _value(setting), markup.escape(setting.origin)) for setting in environment.settings]
    notes = [markup.line(markup.prose(f"note: {note}")) for note in environment.notes]
    return markup.page(markup.html_table(_HEAD, rows), *notes)


def _value(setting: Setting) -> str:
    value = markup.escape(setting.value)
    return value if setting.value == KEYS[setting.key].default else f"<b>{value}</b>"
