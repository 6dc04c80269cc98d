"""From nested settings to the typed arguments of `evaluate`. Every key is checked."""

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.methods.registry import METHODS

_SCALARS = {
    "backbone": str,
    "image_size": int,
    "protocol": str,
    "num_episodes": int,
    "seed": int,
    "batch_size": int,
    "cache_dir": str,
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a comma-separated list",
    dict: "a section with keys of its own",
}


def evaluation_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of `evaluate`, apart from `workdir`."""
    for key in settings:
        check_choice("config key", key, ["datasets", "methods", *_SCALARS, *METHODS, "variants", "per_dataset"])

    known, names = _methods(settings, {}, ""), _typed(tuple, "methods", settings["methods"])
    for name in names:
        check_choice("method", name, known)

    per_dataset = {}
    for dataset, sections in _typed(dict, "per_dataset", settings["per_dataset"]).items():
        for name in _typed(dict, f"per_dataset.{dataset}", sections):
            check_choice(f"method in per_dataset.{dataset}:", name, known)
        own = _methods(settings, sections, f"per_dataset.{dataset}.")
        per_dataset[dataset] = {name: own[name] for name in names if own[name] != known[name]}

    return {
        "datasets": _datasets(settings["datasets"]),
        "methods": {name: known[name] for name in names},
        "per_dataset": per_dataset,
        **{key: None if settings[key] is None else _typed(kind, key, settings[key]) for key, kind in _SCALARS.items()},
    }


def _methods(settings: Mapping[str, Any], sections: Mapping[str, Any], prefix: str) -> dict[str, Method]:
    """Returns every method and variant, given one dataset's sections and the start of their keys."""
    methods = {}
    for name, cls in METHODS.items():
        methods[name] = _with_fields(_with_fields(cls(), name, settings[name]), prefix + name, sections.get(name, {}))
    for name, section in _typed(dict, "variants", settings["variants"]).items():
        fields = dict(_typed(dict, f"variants.{name}", section))
        if name in METHODS:
            raise InputError(f"Variant {name} has a method's name; rename it.")
        check_choice(f"variants.{name}.method", kind := fields.pop("method", None), METHODS)
        variant = _with_fields(methods[kind], f"variants.{name}", fields)
        methods[name] = _with_fields(variant, prefix + name, sections.get(name, {}))
    return methods


def _datasets(value: Any) -> tuple[str, ...]:
    """Splits at commas, unless they are part of one folder's name."""
    is_one_folder = isinstance(value, str) and os.path.isdir(os.path.expanduser(value))
    return (value,) if is_one_folder else _typed(tuple, "datasets", value)


def _with_fields(method: Method, key: str, section: Any) -> Method:
    kinds = {field.name: type(field.default) for field in dataclasses.fields(method)}
    changes = {}
    for name, value in _typed(dict, key, section).items():
        if not kinds:
            raise InputError(f"Unknown config key '{key}.{name}'; this method has no settings.")
        check_choice("config key", f"{key}.{name}", [f"{key}.{field}" for field in kinds])
        changes[name] = _typed(kinds[name], f"{key}.{name}", value)
    try:
        method = method.replace(**changes)
        check_hyperparameters(method)
    except InputError as error:
        raise InputError(f"In config section {key}: {error}") from None
    return method


def _typed(kind: type, key: str, value: Any) -> Any:
    """Converts a flag's text, or checks a config file's value."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if type(value) is kind and kind is not tuple:
        return value
    if kind is tuple and isinstance(value, str | list | tuple):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return tuple(_typed(str, key, item) for item in items if item != "")
    if kind is bool and str(value).lower() in _BOOLEANS:
        return _BOOLEANS[str(value).lower()]
    if kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(str(value))
    raise InputError(f"Config key {key} must be {_EXPECTED[kind]}, not {value!r}.")
