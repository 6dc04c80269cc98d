"""The few sizes that a support is padded to, so that one more image seldom compiles anything."""

from typing import NamedTuple

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import IMAGES, MAPS

_STEP, _COSTLY_STEP = 128, 16  # The second is for methods that read maps or images.
_STEP_BITS = 3  # Past those, each doubling has four sizes, so padding adds at most a quarter.


class Padded(NamedTuple):
    """Images' numbers, followed by repeats; and which are real."""

    images: np.ndarray
    mask: np.ndarray


def padded_size(count: int, needs: Needs) -> int:
    """Rounds a number of images up."""
    least = _COSTLY_STEP if needs.representation in (MAPS, IMAGES) else _STEP
    step = max(least, 2 ** count.bit_length() >> _STEP_BITS)
    return -(-count // step) * step


def pad(images: np.ndarray, needs: Needs) -> Padded:
    """Pads images' numbers for a method with these needs."""
    size = padded_size(len(images), needs)
    return Padded(np.resize(images, size), np.arange(size) < len(images))
