"""What all models that the `transformers` library saved have in common: their two configs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from ifr_jax.backbones.contract import Facts
from ifr_jax.backbones.family import Weights, check_config
from ifr_jax.backbones.hub import CONFIG, PREPROCESSOR_CONFIG, read_json
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_integer, first_line

_FILTERS = {2: "bilinear", 3: "bicubic"}


@contextlib.contextmanager
def following_config(weights: Weights) -> Iterator[Mapping[str, Any]]:
    """Yields the model's config. A fault in following it becomes an error that names the folder and the cause."""
    folder = weights.path.parent
    check_config(weights.config, folder)
    if "model_type" not in weights.config:
        raise InputError(f"Weights from `transformers` need their {CONFIG}; put it in {folder}.")
    try:
        yield weights.config
    except (KeyError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use the model in {folder} ({cause}); download or save it again.") from error


def pretrained_facts(weights: Weights, processor_defaults: Mapping[str, Any]) -> Facts:
    """Returns the facts, given what the model's image processor does where its config is silent."""
    processor = {**processor_defaults, **read_json(weights.path.with_name(PREPROCESSOR_CONFIG))}
    return Facts(_preprocessing(processor), saw_imagenet=True)


def _preprocessing(processor: dict[str, Any]) -> Preprocessing:
    size = processor["size"]
    keep_aspect_ratio = isinstance(size, dict) and "shortest_edge" in size
    resized = size["shortest_edge"] if keep_aspect_ratio else _side(size)
    cropped = _side(processor["crop_size"]) if processor.get("do_center_crop") else resized
    normalises = processor.get("do_normalize", True)
    return Preprocessing(
        image_size=cropped,
        mean=processor["image_mean"] if normalises else (0, 0, 0),
        std=processor["image_std"] if normalises else (1, 1, 1),
        interpolation=_FILTERS.get(processor["resample"], processor["resample"]),
        crop_fraction=cropped / resized,
        keep_aspect_ratio=keep_aspect_ratio,
    )


def _side(size: int | dict[str, int]) -> int:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else (size, size)
    check_integer("size", height, minimum=1)
    if height != width:
        raise InputError(f"its images are {height} x {width}, not square")
    return height
