"""One setting's value, as the type that its key needs."""

import contextlib
import os
from typing import Any

from ifr_jax.core.errors import InputError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a comma-separated list",
    dict: "a section with keys of its own",
}


def typed(kind: type, key: str, value: Any, item_kind: type = str) -> Any:
    """Converts a flag's text, or checks a config file's value."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is kind and kind is not tuple:
        return value
    if kind is tuple and isinstance(value, str | list | tuple | range):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return tuple(typed(item_kind, key, item) for item in items if item != "")
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(str(value))
    raise InputError(f"Config key {key} must be {_EXPECTED[kind]}, not {value!r}.")
