"""A model's folder as the Hugging Face Hub keeps it: weights, beside files that describe them."""

import json
from pathlib import Path
from typing import Any

from ifr_jax.errors import InputError, first_line

_INDEX_SUFFIX = ".index.json"
WEIGHTS = tuple(name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", _INDEX_SUFFIX))
"""In order of preference. An index lists the shards of weights that were split."""

CONFIG, _MODEL_CARD = "config.json", "README.md"
PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG = "preprocessor_config.json", "processor_config.json"
DESCRIPTIONS = (CONFIG, PREPROCESSOR_CONFIG, _PROCESSOR_CONFIG, _MODEL_CARD)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file, or none if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def weights_in(folder: Path) -> list[Path]:
    """Returns the weights that have one of the Hub's names, the preferred first."""
    return [folder / name for name in WEIGHTS if (folder / name).is_file()]


def shards_of(weights: Path) -> list[Path]:
    """Returns the files that hold the tensors: those that an index lists, or else the file itself."""
    if not weights.name.endswith(_INDEX_SUFFIX):
        return [weights]
    weight_map = read_json(weights).get("weight_map")
    names = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if not names or any(name != Path(name).name for name in names):
        raise InputError(f"{weights} has no weight_map that lists files of its own folder; download it again.")
    return [weights.parent / name for name in names]


def read_image_processor(folder: Path) -> dict[str, Any]:
    """Returns the settings of the model's image processor, from where `transformers` looks for them."""
    nested = read_json(folder / _PROCESSOR_CONFIG).get("image_processor")
    return nested if isinstance(nested, dict) else read_json(folder / PREPROCESSOR_CONFIG)


def read_licence(folder: Path) -> str | None:
    """Returns the licence in the front matter of the model card, if there is one that can be read."""
    from huggingface_hub import metadata_load

    try:
        card = metadata_load(folder / _MODEL_CARD) or {}
    except Exception:  # The system's, the decoder's or YAML's. A README never stops the weights from loading.
        return None
    licence = card.get("license_name") or card.get("license")  # The former is given where the latter is "other".
    if isinstance(licence, list):
        licence = ", ".join(map(str, licence))
    return str(licence) if licence else None
