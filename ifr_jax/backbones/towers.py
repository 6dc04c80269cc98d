"""Models with an image tower and a text tower, each of which is read without the other."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ifr_jax.backbones.family import Weights
from ifr_jax.backbones.models.text_encoder import TextArchitecture
from ifr_jax.backbones.transformer_configs import Config, block_design
from ifr_jax.storage.arrays import Tensors

VISION_TENSOR = r"(vision_model\.)?embeddings\.patch_embedding\.weight"
TEXT_NAMES = {r"^text_model\.": "", r"^embeddings\.token_embedding\.weight": "token_embed"}

_TEXT = ("text_model.", "text_projection.")
_UNUSED = ("logit_scale", "logit_bias", "position_ids")


class TextCheckpoint(NamedTuple):
    """A text tower's tensors, under the names of its layers."""

    tensors: Tensors
    architecture: TextArchitecture


TextReader = Callable[[Weights], TextCheckpoint]

TEXT_READERS: dict[str, TextReader] = {}
"""By the config's `model_type`."""


def register_text_tower(model_type: str) -> Callable[[TextReader], TextReader]:
    """Returns a decorator for the function that reads such a model's text tower."""

    def add(read: TextReader) -> TextReader:
        TEXT_READERS[model_type] = read
        return read

    return add


def tower_config(config: Config, tower: str, defaults: Config) -> Config:
    """Returns the "vision" or "text" part of a config, or all of one that describes a single tower."""
    stated = config.get(f"{tower}_config_dict") or config.get(f"{tower}_config")  # The first is an older name.
    is_single = config["model_type"].endswith(f"_{tower}_model")
    return {**defaults, **(config if is_single else stated or {})}


def tower_tensors(weights: Weights, tower: str) -> Tensors:
    """Reads the tensors of the "vision" or the "text" tower."""
    names = [name for name in weights.tensors if name.startswith(_TEXT) == (tower == "text")]
    return {name: weights.tensors[name] for name in names if not name.endswith(_UNUSED)}


def text_architecture(config: Config, **own: Any) -> TextArchitecture:
    """Returns what a text tower's config describes, with a family's own fields."""
    sizes = config["num_hidden_layers"], config["vocab_size"], config["max_position_embeddings"]
    return TextArchitecture(block_design(config), *sizes, **own)
