"""What all models that the `transformers` library saved have in common: their two configs."""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ifr_jax.backbones.contract import Facts
from ifr_jax.backbones.family import Weights, check_config
from ifr_jax.backbones.image_processor import follow_processor
from ifr_jax.backbones.model_folder import CONFIG, PREPROCESSOR_CONFIG, read_image_processor, read_licence
from ifr_jax.errors import InputError, first_line

_log = logging.getLogger(__name__)


@contextlib.contextmanager
def following_config(weights: Weights) -> Iterator[Mapping[str, Any]]:
    """Yields the model's config. A fault in following it becomes an error that names the folder and the cause."""
    folder = weights.path.parent
    check_config(weights.config, folder)
    if "model_type" not in weights.config:
        raise InputError(f"Weights from `transformers` need their {CONFIG}; put it in {folder}.")
    try:
        yield weights.config
    except (ArithmeticError, KeyError, TypeError, ValueError) as error:
        cause = f"no {error}" if isinstance(error, KeyError) else first_line(error)
        raise InputError(f"Cannot use the model in {folder} ({cause}); download or save it again.") from error


def pretrained_facts(weights: Weights, processor_defaults: Mapping[str, Any]) -> Facts:
    """Returns the facts, given what the family's usual image processor does where a config is silent."""
    folder = weights.path.parent
    settings = read_image_processor(folder)
    preprocessing = follow_processor(settings, processor_defaults)
    if not settings:
        _log.warning("%s has no %s, so %s is assumed.", folder, PREPROCESSOR_CONFIG, preprocessing)
    return Facts(preprocessing, saw_imagenet=True, licence=read_licence(folder))
