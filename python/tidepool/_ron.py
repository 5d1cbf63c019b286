"""Writes Python values as a config spells them."""

import os
from collections.abc import Mapping

from tidepool._errors import InputError
from tidepool_worker.protocol import UserValue


def to_ron(value: UserValue, setting: str) -> str:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).lower()
    if value is None or isinstance(value, int | float):
        return repr(value)
    if isinstance(value, str | os.PathLike):
        return f'"{"".join(map(_escaped, os.fspath(value)))}"'
    if isinstance(value, Mapping):
        fields = (f"{to_ron(str(key), setting)}: {to_ron(item, f'{setting}.{key}')}" for key, item in value.items())
        return f"{{{', '.join(fields)}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(to_ron(item, f'{setting}[{index}]') for index, item in enumerate(value))}]"
    raise InputError(f"{setting} is {type(value).__name__}; a setting takes text, numbers, paths, lists and dicts")


def _escaped(character: str) -> str:
    if character in '"\\':
        return f"\\{character}"
    return character if character.isprintable() else f"\\u{{{ord(character):x}}}"
