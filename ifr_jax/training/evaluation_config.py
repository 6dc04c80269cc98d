"""The `evaluate.json` of a training run: a config for its backbone, with the method that it was validated with."""

from pathlib import Path
from typing import Any

from ifr_jax.backbones.model_folder import read_json
from ifr_jax.core.method import Method
from ifr_jax.errors import InputError
from ifr_jax.evaluation.writing import write_whole
from ifr_jax.methods.registry import METHODS, kind_of
from ifr_jax.storage.descriptions import complete, to_json
from ifr_jax.storage.formats import Format
from ifr_jax.storage.paths import as_path


def _record_pooling(config: dict[str, Any]) -> dict[str, Any]:
    """Version 1 always pooled by the mean."""
    return {"pooling": "mean"} | config


FORMAT = Format("evaluate.json", "Give the one in the work folder of `ifr train`.", upgrades=(_record_pooling,))


def write_evaluation_config(folder: Path, method: Method, pooling: str) -> None:
    """Replaces the folder's config."""
    kind = kind_of(method)
    config = {"format_version": FORMAT.version, "backbone": ".", "pooling": pooling, "methods": kind, kind: method}
    write_whole(as_path(folder / FORMAT.kind), to_json(config, indent=2))


def read_evaluation_config(path: Path) -> dict[str, Any]:
    """Returns config keys. The backbone's path, which is stored relative to the file, is made absolute."""
    config = read_json(path)
    if "format_version" not in config:
        raise InputError(f"Config {path} is not the {FORMAT.kind} of a training run. {FORMAT.remedy}")
    version = config.pop("format_version")
    config = FORMAT.upgrade(config, version, path)
    for name, cls in METHODS.items():
        if isinstance(config.get(name), dict):
            config[name] = complete(cls, config[name])
    return config | {"backbone": str(path.resolve().parent / str(config.get("backbone", "")))}
