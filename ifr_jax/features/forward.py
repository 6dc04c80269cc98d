"""The pure function from pixels to features. Everything that embeds an image, or differentiates that, calls it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_preprocessing import Inputs
from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.core.readouts import Readout
from ifr_jax.core.shapes import Features
from ifr_jax.runtime.precision import cast_floats


def features_of(
    backbone: Backbone, pixels: Inputs, readouts: Sequence[Readout], dtype: DTypeLike | None = None
) -> list[Features]:
    """Returns each readout of resized pixels, from one pass. Only the backbone computes in `dtype`."""
    images = backbone.preprocessing.normalise(jax.tree.map(as_fractions, pixels))
    outputs = backbone.outputs(images if dtype is None else jax.tree.map(lambda x: x.astype(dtype), images))
    outputs = cast_floats(outputs, jnp.result_type(*jax.tree.leaves(images))).replace(images=images)
    return [readout.read(outputs) for readout in readouts]
