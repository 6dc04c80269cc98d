"""What an image processor of the `transformers` library does, as a `Preprocessing`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_integer

_FILTERS = {2: "bilinear", 3: "bicubic"}
_BYTE_STEP = 1 / 255
_CONVNEXT_UNCROPPED_FROM = 384

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "crop_size": 224,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}

# What each class of processor does where its config is silent.
CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {"size": 224, "resample": 2, **_HALVES},
    "Siglip": {"size": 224, "resample": 3, **_HALVES},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224, "resample": 3, **_HALVES},
    "DINOv3ViT": {"size": 224, "resample": 2, "image_mean": Preprocessing.mean, "image_std": Preprocessing.std},
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256, "resample": 3, **_HALVES},
    "CLIP": _CLIP,
    "Bit": _CLIP,
}


class _Resizing(NamedTuple):
    resized_side: int
    cropped_side: int
    keep_aspect_ratio: bool


def follow_processor(settings: Mapping[str, Any], family_defaults: Mapping[str, Any]) -> Preprocessing:
    """Returns what a processor does. The family's defaults stand in for those of a class that is not named or known.

    Defaults whose `size` has a `shortest_edge` make a plain number mean that too, and those with a `crop_pct` are
    ConvNeXt's.
    """
    defaults = CLASS_DEFAULTS.get(_class_name(settings), family_defaults)
    processor = {**defaults, **{key: value for key, value in settings.items() if value is not None}}
    resizing = _resizing(processor, defaults)
    mean, std = _mean_and_std(processor)
    return Preprocessing(
        image_size=resizing.cropped_side,
        mean=mean,
        std=std,
        interpolation=_FILTERS.get(processor["resample"], processor["resample"]),
        crop_fraction=resizing.cropped_side / resizing.resized_side,
        keep_aspect_ratio=resizing.keep_aspect_ratio,
    )


def _class_name(settings: Mapping[str, Any]) -> str:
    name = settings.get("image_processor_type") or settings.get("feature_extractor_type")
    return re.sub("(ImageProcessor|FeatureExtractor).*", "", str(name))


def _resizing(processor: Mapping[str, Any], defaults: Mapping[str, Any]) -> _Resizing:
    size, crops = processor["size"], processor.get("do_center_crop")
    if not processor.get("do_resize", True):
        # Its images come at the right size already. These are left alone, and any other must be brought to it.
        side = _side(processor["crop_size"] if crops else size)
        return _Resizing(side, side, keep_aspect_ratio=False)

    side = _side(size)
    resizing = _Resizing(side, side, _is_shortest_edge(defaults["size"] if isinstance(size, int) else size))
    if "crop_pct" in defaults:
        is_cropped = side < _CONVNEXT_UNCROPPED_FROM
        resizing = _Resizing(int(side / processor["crop_pct"]) if is_cropped else side, side, is_cropped)
    return resizing._replace(cropped_side=_side(processor["crop_size"])) if crops else resizing


def _is_shortest_edge(size: Any) -> bool:
    return isinstance(size, dict) and size.get("shortest_edge") is not None


def _side(size: Any) -> int:
    if _is_shortest_edge(size):
        if size.get("longest_edge") is not None:
            raise InputError("its images are resized within a longest_edge, not to a square")
        size = size["shortest_edge"]
    if isinstance(size, dict):
        size = [size["height"], size["width"]]
    height, width = size if isinstance(size, list | tuple) else (size, size)
    check_integer("size", height, minimum=1)
    if height != width:
        raise InputError(f"its images are {height} x {width}, not square")
    return height


def _mean_and_std(processor: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns both for pixels from 0 to 1, whatever the scale of the processor's own."""
    step = processor.get("rescale_factor", _BYTE_STEP) if processor.get("do_rescale", True) else 1
    white = step / _BYTE_STEP
    if not white > 0:
        raise InputError(f"its rescale_factor is {step}, not above 0")
    mean, std = (processor["image_mean"], processor["image_std"]) if processor.get("do_normalize", True) else (0, 1)
    return tuple(np.full(3, mean) / white), tuple(np.full(3, std) / white)
