"""Checks that validation data is like the test data, and is not the test data."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.errors import InputError
from ifr_jax.evaluation.named_episodes import open_source
from ifr_jax.features.originals import content_hash
from ifr_jax.runtime.threads import in_threads, num_readers
from ifr_jax.storage.paths import Location

_MAX_COMPARED = 5000  # Of a dataset's images, evenly spaced.
_MAX_SHARED = 0.01  # Public datasets have a few duplicates between their splits.

_log = logging.getLogger(__name__)


def check_same_features(locations: Sequence[str]) -> None:
    """Refuses images beside files of features, and files that `ifr embed` made in different ways."""
    given = [location for location in locations if is_feature_file(location)]
    if 0 < len(given) < len(locations):
        raise InputError("The datasets and the validation data must both be images, or both be files of features.")
    notes = {location: open_feature_file(location).notes.settings for location in given}
    for key in ("backbone", "image_size", "pooling"):
        values: dict[Any, str] = {own[key]: location for location, own in notes.items() if key in own}
        if len(values) > 1:
            raise InputError(f"{' and '.join(values.values())} differ in their {key}; embed them in the same way.")


def check_apart(
    tested: Sequence[str], test_split: str, validation: Sequence[str], split: str, cache_dir: Location | None
) -> None:
    """Refuses validation data that shares more than a trace of its images with the test data."""

    def hashes(location: str, split: str) -> set[bytes]:
        dataset = open_source(location, split, cache_dir)
        images = np.linspace(0, dataset.num_images - 1, min(dataset.num_images, _MAX_COMPARED)).round().astype(int)
        return set(in_threads(lambda image: content_hash(dataset.read(image)), images.tolist(), num_readers()))

    in_test = set[bytes]().union(*(hashes(location, test_split) for location in tested))
    for location in validation:
        own = hashes(location, split)
        shared = len(own & in_test)
        if shared > _MAX_SHARED * min(len(own), len(in_test)):
            raise InputError(
                f"The grid would be chosen on images of {location} that are also tested; set validation to other "
                "datasets, or test on one that has a split named valid."
            )
        if shared:
            _log.warning("The test data has at least %d of the images of %s.", shared, location)
