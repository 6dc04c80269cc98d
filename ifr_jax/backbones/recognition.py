"""The facts of weights whose tensors do not show them: from timm's config, or from how a checkpoint was saved."""

import dataclasses
import logging
import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

from ifr_jax.backbones.contract import Facts
from ifr_jax.backbones.family import Weights
from ifr_jax.backbones.model_folder import CONFIG, read_licence
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.errors import InputError, check_choice, first_line

DINO = Preprocessing(interpolation="bicubic", crop_fraction=224 / 256, keep_aspect_ratio=True)
FEWTURE = Preprocessing(crop_fraction=224 / 256)
FEWTURE_CIFAR_FS = dataclasses.replace(FEWTURE, mean=(0.5071, 0.4866, 0.4409), std=(0.2009, 0.1984, 0.2023))

# By the dataset that a pre-trained checkpoint's arguments name. DINO's and iBOT's name none.
_FEWTURE_DATASETS = {"miniimagenet": FEWTURE, "tieredimagenet": FEWTURE, "fc100": FEWTURE, "cifar_fs": FEWTURE_CIFAR_FS}

# From the keys of timm's config to the fields of `Preprocessing`.
_TIMM_VALUES = {"mean": "mean", "std": "std"}
_TIMM_RESIZING = {"interpolation": "interpolation", "crop_pct": "crop_fraction"}
_KEEPS_ASPECT_RATIO = {"center": True, "squash": False}  # By timm's `crop_mode`.
_HARMLESS_ARGUMENTS = r"in_chans|num_classes|\w*drop_\w*rate"

_log = logging.getLogger(__name__)


def transformer_facts(weights: Weights) -> Facts:
    """Tells FewTURE's two kinds of checkpoint from the releases of DINO, iBOT and timm."""
    dataset = str(getattr(weights.extras.get("args"), "dataset", None))
    if "params" in weights.extras:
        facts = Facts(FEWTURE, temperature=_temperature(weights))
    elif dataset in _FEWTURE_DATASETS:
        facts = Facts(_FEWTURE_DATASETS[dataset])
    elif "teacher" in weights.extras and "args" not in weights.extras:
        _log.warning(
            "%s has a teacher but no args, so it is taken for one of FewTURE's downloads, with %s. "
            "If it was trained on CIFAR-FS or by other code, set the preprocessing.",
            weights.path,
            FEWTURE,
        )
        facts = Facts(FEWTURE)
    else:
        facts = Facts(DINO, saw_imagenet=True)
    return apply_timm_config(facts, weights, with_resizing=True)


def timm_arguments(weights: Weights, free: str, usual: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns the config's `model_args`. One whose name does not match `free` must have its usual value."""
    arguments, config = weights.config.get("model_args") or {}, weights.path.with_name(CONFIG)
    if not isinstance(arguments, Mapping):
        raise InputError(f"The model_args in {config} are {arguments!r}; they must map names to values.")
    for key, value in arguments.items():
        if not (re.fullmatch(f"{free}|{_HARMLESS_ARGUMENTS}", key) or (key, value) in usual.items()):
            raise InputError(f"{config} sets {key} to {value!r}, which cannot be followed; use a model without it.")
    return arguments


def apply_timm_config(facts: Facts, weights: Weights, with_resizing: bool) -> Facts:
    """Returns the facts with what timm's config says of the values, the licence and perhaps the resizing."""
    settings = weights.config.get("pretrained_cfg", {})
    names = _TIMM_VALUES | _TIMM_RESIZING if with_resizing else _TIMM_VALUES
    try:
        fields: dict[str, Any] = {field: settings[key] for key, field in names.items() if key in settings}
        if with_resizing and "input_size" in settings:
            fields["image_size"] = settings["input_size"][-1]
        if with_resizing and "crop_mode" in settings:
            check_choice("crop_mode", settings["crop_mode"], _KEEPS_ASPECT_RATIO)
            fields["keep_aspect_ratio"] = _KEEPS_ASPECT_RATIO[settings["crop_mode"]]
        preprocessing = dataclasses.replace(facts.preprocessing, **fields)
        licence = str(settings["license"]) if "license" in settings else None
    except (LookupError, TypeError, ValueError) as error:
        config = weights.path.with_name(CONFIG)
        raise InputError(f"Cannot read {config} ({first_line(error)}); download it again.") from error
    if licence is None and weights.config:
        licence = read_licence(weights.path.parent)
    return dataclasses.replace(facts, preprocessing=preprocessing, licence=licence)


def _temperature(weights: Weights) -> float | None:
    """FewTURE learns log tau, but saves tau itself."""
    tau = weights.extras.get("temp_sim")
    if tau is None:
        return None
    if not (isinstance(tau, numbers.Real) and 0 < float(tau) < math.inf):
        raise InputError(f"temp_sim in {weights.path} is {tau!r}; it must be a positive number, or left out.")
    return float(tau)
