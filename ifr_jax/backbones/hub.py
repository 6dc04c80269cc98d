"""Model folders as the Hugging Face Hub keeps them: weights, beside JSON files that describe them."""

import contextlib
import json
from pathlib import Path
from typing import Any

from ifr_jax.backbones.architectures import SUPPORTED
from ifr_jax.core.errors import InputError, first_line

WEIGHTS = ("model.safetensors", "pytorch_model.bin")
CONFIG, PREPROCESSOR_CONFIG = "config.json", "preprocessor_config.json"


def download(hub_id: str) -> Path:
    """Returns a model's weights file, with its configs beside it, from the Hub's cache if they are there."""
    config = read_json(_fetch(hub_id, CONFIG))
    if "model_type" in config:
        check_model_type(config, hub_id)  # Before its weights, which may be gigabytes.
        _fetch(hub_id, PREPROCESSOR_CONFIG)
    return _fetch(hub_id, *WEIGHTS)


def check_model_type(config: dict[str, Any], source: object) -> None:
    """Refuses the config of a `transformers` model that is not a plain ViT or DINOv2."""
    if config.get("model_type") not in ("vit", "dinov2"):
        raise InputError(f"{source} is a model of type {config.get('model_type')!r}, which cannot load. {SUPPORTED}")


def read_json(path: Path) -> dict[str, Any]:
    """Returns the settings in a config file, or none if there is no such file."""
    try:
        return {**json.loads(path.read_bytes())} if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"Cannot read {path} ({first_line(error)}); download it again.") from error


def _fetch(hub_id: str, *names: str) -> Path:
    """Returns the first of these files that the model has."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        for name in names:
            if isinstance(cached := try_to_load_from_cache(hub_id, name), str):
                return Path(cached)
        for name in names[:-1]:
            with contextlib.suppress(errors.RemoteEntryNotFoundError):
                return Path(hf_hub_download(hub_id, name))
        return Path(hf_hub_download(hub_id, names[-1]))
    except Exception as error:  # The client raises its own errors, its HTTP library's and OSError.
        raise InputError(
            f"Backbone {hub_id!r} is not a local path, and the Hugging Face Hub did not supply it "
            f"({first_line(error)}). Check the name and the connection."
        ) from error
