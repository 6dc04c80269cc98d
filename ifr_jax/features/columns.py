"""The kinds of entry that the cache can hold for an image, and requests for them."""

from typing import NamedTuple

import numpy as np

from ifr_jax.core.method import Needs
from ifr_jax.core.readouts import MAPS, Readout
from ifr_jax.features.views import View, views_of


class Column(NamedTuple):
    """One readout of images as they are, or of one view of them."""

    readout: Readout
    view: View | None = None


class Request(NamedTuple):
    """One readout of some images, or of one view of them."""

    readout: Readout
    images: np.ndarray
    view: View | None = None


def requests_for(needs: Needs, seed: int, support: np.ndarray, others: np.ndarray) -> list[Request]:
    """Returns what a method reads of a support, and of the images that it is given besides."""
    plain = Request(needs.representation, np.concatenate([support, others]))
    return [plain, *(Request(MAPS, support, view) for view in views_of(needs, seed))]
