"""How an evaluation maps a dataset's images of more than 8 bits to bytes, and how its experiment records that."""

import hashlib
import logging
from collections.abc import Mapping
from typing import Any

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import PLAIN, UNMEASURED, Decoding, may_be_deep
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.probing import decoding_for, probed_images
from ifr_jax.runtime.threads import in_threads, num_readers

LEVELS = "levels"
"""The key in a dataset's entry. None, or its absence from what the first release stored, means the plain decoding."""

_SHALLOW = "8 bits"  # The kind of an empty entry in the cache, under a hash of such an image's stamp.

_log = logging.getLogger(__name__)


def choose_decoding(name: str, dataset: Dataset, stored: Mapping[str, Any] | None, cache: FeatureCache) -> Decoding:
    """Returns the decoding that the stored experiment began with, or else one that suits the dataset."""
    if stored is not None and name in stored["datasets"]:
        described = stored["datasets"][name].get(LEVELS)
        if described is None:
            return PLAIN
        decoding = Decoding.restore({LEVELS: described})
        for levels in decoding.levels:
            _log.info("%s: reading %s, as the stored results did.", name, levels)
        return decoding
    if dataset.meta_dataset is None and not cache.repairing(lambda: _may_hold_deep_images(dataset, cache)):
        return UNMEASURED
    return decoding_for(name, dataset)


def describe_levels(decoding: Decoding) -> list[dict[str, Any]] | None:
    """Returns what a dataset's entry holds under `LEVELS`."""
    return None if decoding == PLAIN else decoding.describe()[LEVELS]


def _may_hold_deep_images(dataset: Dataset, cache: FeatureCache) -> bool:
    """Looks at the images that would be measured, and remembers those of 8 bits, so that a later run reads none."""

    def look(image: int) -> tuple[bool, bytes | None]:
        """Returns whether the image may be deep, and any key that the cache lacks for it."""
        stamp = dataset.stamp(image)
        key = hashlib.sha256(ascii(stamp).encode()).digest() if stamp else None
        if key and cache.holds(_SHALLOW, [key]) == [True]:
            return False, None
        try:
            return may_be_deep(dataset.read(image)), key
        except InputError:  # It is refused when it is needed, if it ever is.
            return False, None

    looks = list(in_threads(look, probed_images(dataset.num_images), num_readers()))
    cache.write((_SHALLOW, key, b"") for is_deep, key in looks if key and not is_deep)
    return any(is_deep for is_deep, _ in looks)
