"""Settings' values, as the types that their annotations name."""

import contextlib
import os
import types
import typing
from typing import Any

from ifr_jax.errors import InputError, check_choice
from ifr_jax.fields import field_type, main_type, settings_of

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a comma-separated list",
    dict: "a section with keys of its own",
}


def convert(annotation: Any, key: str, value: Any) -> Any:
    """Converts a flag's text, or checks a config file's value. Of a union, the first type counts, and None."""
    kind, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if kind in (typing.Union, types.UnionType):
        return None if value is None and types.NoneType in arguments else convert(main_type(annotation), key, value)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is tuple and isinstance(value, str | list | tuple | range):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return tuple(convert(arguments[0] if arguments else str, key, item) for item in items if item != "")
    if type(value) is kind or not (kind in _EXPECTED or isinstance(value, str)):
        return value
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(str(value))
    raise InputError(f"Config key {key} must be {_EXPECTED.get(kind, 'set in a config file')}, not {value!r}.")


def convert_section(original: Any, key: str, section: Any) -> dict[str, Any]:
    """Returns a section's values, each as the type of the dataclass's field that it sets."""
    current, prefix = settings_of(original), f"{key}." if key else ""
    values = {}
    for name, value in convert(dict, key, section).items():
        if not current:
            raise InputError(f"Unknown config key '{key}.{name}'; this section has no settings.")
        check_choice("config key", prefix + name, [prefix + field for field in current])
        annotation = _usable(field_type(type(original), name), current[name])
        values[name] = value if value is current[name] else convert(annotation, prefix + name, value)
    return values


def _usable(annotation: Any, example: Any) -> Any:
    """Returns the annotation; or, where a user's class has one that says too little, the type of the field's value."""
    kind = main_type(annotation)
    if kind in (bool, int, float, str) or typing.get_origin(kind) is tuple:
        return annotation
    if isinstance(example, tuple) and example:
        return types.GenericAlias(tuple, (type(example[0]), ...))
    return type(example)
