"""The built-in readouts, under their public names."""

import enum

from ifr_jax.core import readouts
from ifr_jax.core.readouts import Moments, Readout, is_maps, is_vectors, wrong_form
from ifr_jax.core.shapes import Features
from ifr_jax.methods import pyramid_groups


class Representation(Readout, enum.Enum):
    """The built-in readouts, which a method names in its `Needs`.

    Of the first three, each can be computed from those after it, and `of(features)` does so. A method's field that
    holds one is stored as its number.

    Attributes:
        POOLED: A vector [N, C] for each image: the backbone's own embedding, or the mean of its maps.
        MOMENTS: The `mean` and `variance` [N, C] of the maps over their positions.
        MAPS: Maps [N, H, W, C].
        STAGES: Pyramid's groups of features from several depths.
        IMAGES: The backbone's normalised input [N, size, size, 3].

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import methods
        >>> methods.Representation.POOLED.of(np.ones((2, 3, 3, 8))).shape
        (2, 8)
    """

    POOLED = 1, readouts.POOLED
    MOMENTS = 2, readouts.MOMENTS
    MAPS = 3, readouts.MAPS
    STAGES = 4, pyramid_groups.STAGES
    IMAGES = 5, readouts.IMAGES

    def __new__(cls, number: int, readout: Readout) -> "Representation":
        member = object.__new__(cls)
        member._value_ = number
        return member

    def __init__(self, number: int, readout: Readout) -> None:
        vars(self).update(vars(readout))

    def __repr__(self) -> str:
        return f"Representation.{self.name}"

    @classmethod
    def held_by(cls, features: Features) -> "Representation":
        """Returns the form that the features are in. Images cannot be told from maps."""
        if isinstance(features, pyramid_groups.Stages):
            return cls.STAGES
        if isinstance(features, Moments):
            return cls.MOMENTS
        if not (is_maps(features) or is_vectors(features)):
            raise wrong_form(features, "one of the built-in forms")
        return cls.MAPS if is_maps(features) else cls.POOLED
