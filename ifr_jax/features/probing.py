"""Measures what black and white are in a collection's images of more than 8 bits."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import PLAIN, UNMEASURED, Decoding, may_be_deep, read_pixels
from ifr_jax.data.levels import Levels, levels_of, shared_levels
from ifr_jax.errors import InputError
from ifr_jax.features.originals import Source, source_in
from ifr_jax.runtime.progress import activity
from ifr_jax.runtime.threads import in_threads, num_readers

_MAX_PROBED = 128

_log = logging.getLogger(__name__)


def decoding_for(name: str, dataset: Dataset) -> Decoding:
    """Returns how to read a dataset. The benchmark's datasets are read as the benchmark reads them."""
    if dataset.meta_dataset is not None:
        return PLAIN
    return Decoding(measure_levels(name, functools.partial(source_in, dataset), dataset.num_images))


def measure_levels(name: str, source: Callable[[int], Source], num_images: int) -> tuple[Levels, ...]:
    """Returns the levels of each kind of deep image among some that are spread evenly over the collection."""
    probed = probed_images(num_images)
    with activity(f"measuring the levels of {name}"):
        own = list(filter(None, in_threads(_own_levels, map(source, probed), num_readers())))
    shared = shared_levels(own)
    for levels in shared:
        _log.info("%s: reading %s.", name, levels)
    return shared


def probed_images(num_images: int) -> list[int]:
    """Returns the numbers of the images that are measured."""
    return np.linspace(0, num_images - 1, min(num_images, _MAX_PROBED)).round().astype(int).tolist()


def _own_levels(source: Source) -> Levels | None:
    try:
        content = source.read()
        if isinstance(content, bytes) and may_be_deep(content):
            content = read_pixels(content, source.name, UNMEASURED)
    except InputError:  # It is refused when it is needed, if it ever is.
        return None
    return levels_of(content) if isinstance(content, np.ndarray) else None
