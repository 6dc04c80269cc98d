"""Runs a backbone over batches of images, or of their augmented views, on all local devices."""

import functools
import hashlib
from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.saved_form import outputs_program, weights_hash
from ifr_jax.core.readouts import IMAGES, MAPS, MOMENTS, POOLED, Readout
from ifr_jax.core.shapes import Features
from ifr_jax.errors import check_choice
from ifr_jax.features.forward import features_of
from ifr_jax.features.layout import Layout
from ifr_jax.features.views import View, augmentation_step
from ifr_jax.runtime.blocks import at_fixed_size
from ifr_jax.runtime.devices import images_per_batch, local_mesh, over_devices, replicate, spread
from ifr_jax.runtime.precision import DTYPES, PRECISION, cast_floats

_ALWAYS = (POOLED, MOMENTS, MAPS)
"""These cost almost nothing beside the backbone, so one compiled program serves for any of them."""

_FINGERPRINT_LENGTH = 32


class Embedder:
    """A backbone, with what identifies and shapes its features. Each of those is computed when first asked for.

    Attributes:
        precision: With "bfloat16", the backbone's weights and activations are rounded to that. Features are float32.
        layout: From a readout to its `Layout`.
    """

    def __init__(self, backbone: Backbone, precision: str = PRECISION) -> None:
        check_choice("precision", precision, DTYPES)
        self.backbone, self.preprocessing, self.precision = backbone, backbone.preprocessing, precision
        self.batch_size = images_per_batch(self.preprocessing.image_size)
        self.output_shapes = backbone.output_shapes()
        self.layout = functools.cache(functools.partial(Layout.of, output_shapes=self.output_shapes))
        self._mesh = local_mesh()

    @functools.cached_property
    def weights_hash(self) -> str:
        return weights_hash(self.backbone)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the backbone's outputs, other than the image."""
        identity = (outputs_program(self.backbone), self.weights_hash, self.preprocessing, self.precision)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:_FINGERPRINT_LENGTH]

    @functools.cached_property
    def _on_devices(self) -> Backbone:
        if self.precision == PRECISION:
            return replicate(self.backbone.for_device(self.preprocessing.image_size), self._mesh)
        return replicate(cast_floats(self.backbone, DTYPES[self.precision]), self._mesh)

    def __call__(
        self,
        pixels: Sequence[np.ndarray],
        readouts: Sequence[Readout],
        view: View | None = None,
        hashes: Sequence[bytes] = (),
    ) -> list[Features]:
        """Returns each readout of resized images, in NumPy. A view needs the hashes of their contents."""
        extra = sorted(set(readouts) - set(_ALWAYS), key=lambda readout: readout.name)
        computed = (IMAGES,) if set(readouts) == {IMAGES} else (*_ALWAYS, *extra)
        step = embedding_step(self._mesh, computed, DTYPES[self.precision])

        def embed(batch: tuple[np.ndarray | None, np.ndarray]) -> list[Features]:
            seeds, images = spread(batch, self._mesh)
            if view is not None:
                images = augmentation_step(self._mesh, view.augmentations)(None, (seeds, images))
            features = dict(zip(computed, step(self._on_devices, images), strict=True))
            return [features[readout] for readout in readouts]

        seeds = None if view is None else view.seeds(hashes)
        return at_fixed_size(embed, (seeds, np.stack(pixels)), self.batch_size)


@functools.cache
def embedding_step(mesh: Mesh | AbstractMesh, readouts: tuple[Readout, ...], dtype: DTypeLike) -> jax.stages.Wrapped:
    """Returns the function from (backbone, pixels) to each readout."""
    return over_devices(functools.partial(features_of, readouts=readouts, dtype=dtype), mesh)
