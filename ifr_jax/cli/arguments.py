"""From nested settings to the typed arguments of `evaluate`. Every key is checked."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from flax import nnx

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.cli.values import typed
from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.method import Method, check_hyperparameters
from ifr_jax.data.sources import is_path
from ifr_jax.methods.registry import METHODS
from ifr_jax.storage.paths import as_path, is_remote

_SCALARS = {
    "image_size": int,
    "precision": str,
    "protocol": str,
    "split": str,
    "num_episodes": int,
    "seed": int,
    "num_seeds": int,
    "trained_on": tuple,
    "batch_size": int,
    "cache_dir": str,
}
_SECTIONS = ("preprocessing", "variants", "per_dataset", "sweep")
_OTHERS = ("datasets", "data_dir", "methods", "backbone", "weights_dir", "steps", "runs")


def evaluation_arguments(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the keyword arguments of `evaluate`, apart from `workdir`."""
    for key in settings:
        check_choice("config key", key, [*_OTHERS, *_SCALARS, *_SECTIONS, *METHODS])

    known, names = _methods(settings, {}, ""), typed(tuple, "methods", settings["methods"])
    for name in names:
        check_choice("method", name, known)

    per_dataset = {}
    for dataset, sections in typed(dict, "per_dataset", settings["per_dataset"]).items():
        for name in typed(dict, f"per_dataset.{dataset}", sections):
            check_choice(f"method in per_dataset.{dataset}:", name, known)
        own = _methods(settings, sections, f"per_dataset.{dataset}.")
        per_dataset[dataset] = {name: own[name] for name in names if own[name] != known[name]}

    backbone = settings["backbone"]
    return {
        "datasets": [under(settings, "data_dir", dataset) for dataset in _datasets(settings["datasets"])],
        "backbone": backbone if isinstance(backbone, nnx.Module) else under(settings, "weights_dir", backbone),
        "preprocessing": changes(Preprocessing(), "preprocessing", settings["preprocessing"]),
        "steps": typed(tuple, "steps", settings["steps"], int),
        "methods": {name: known[name] for name in names},
        "per_dataset": per_dataset,
        **{key: None if settings[key] is None else typed(kind, key, settings[key]) for key, kind in _SCALARS.items()},
    }


def _methods(settings: Mapping[str, Any], sections: Mapping[str, Any], prefix: str) -> dict[str, Method]:
    """Returns every method and variant, given one dataset's sections and the start of their keys."""
    methods = {}
    for name, cls in METHODS.items():
        methods[name] = with_fields(with_fields(cls(), name, settings[name]), prefix + name, sections.get(name, {}))
    for name, section in typed(dict, "variants", settings["variants"]).items():
        fields = {"method": section} if isinstance(section, Method) else dict(typed(dict, f"variants.{name}", section))
        if name in METHODS:
            raise InputError(f"Variant {name} has a method's name; rename it.")
        if not isinstance(kind := fields.pop("method", None), Method):
            check_choice(f"variants.{name}.method", kind, METHODS)
        variant = with_fields(kind if isinstance(kind, Method) else methods[kind], f"variants.{name}", fields)
        methods[name] = with_fields(variant, prefix + name, sections.get(name, {}))
    return methods


def _datasets(value: Any) -> tuple[str, ...]:
    """Splits at commas, unless they are part of one folder's name."""
    is_one_folder = isinstance(value, str) and os.path.isdir(os.path.expanduser(value))
    return (value,) if is_one_folder else typed(tuple, "datasets", value)


def under(settings: Mapping[str, Any], root_key: str, location: Any) -> str:
    """Resolves a relative path under the folder that this key names, if it names one."""
    location = typed(str, "backbone" if root_key == "weights_dir" else "datasets", location)
    root = settings[root_key] and as_path(typed(str, root_key, settings[root_key]))
    is_relative = is_path(location) and not (os.path.isabs(os.path.expanduser(location)) or is_remote(location))
    return str(root / location) if root and is_relative else location


def changes(original: Any, key: str, section: Any) -> dict[str, Any]:
    """Returns a section's values, each as the type of the dataclass's field that it sets."""
    examples = {
        field.name: getattr(original, field.name) if field.default is dataclasses.MISSING else field.default
        for field in dataclasses.fields(original)
        if not field.metadata.get("weights")
    }
    values, prefix = {}, f"{key}." if key else ""
    for name, value in typed(dict, key, section).items():
        if not examples:
            raise InputError(f"Unknown config key '{key}.{name}'; this method has no settings.")
        check_choice("config key", prefix + name, [prefix + field for field in examples])
        example = examples[name]
        item_kind = type(example[0]) if isinstance(example, tuple) and example else str
        values[name] = typed(type(example), prefix + name, value, item_kind)
    return values


def with_fields(method: Method, key: str, section: Any) -> Method:
    values = changes(method, key, section)
    try:
        method = method.replace(**values)
        check_hyperparameters(method)
    except InputError as error:
        raise InputError(f"In config section {key}: {error}") from None
    return method
