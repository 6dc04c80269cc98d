"""Runs a backbone over batches of images, or of their augmented views, on all local devices."""

import functools
import hashlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_preprocessing import Inputs, input_shapes, stack_inputs
from ifr_jax.backbones.saved_form import outputs_program, weights_hash
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.readouts import IMAGES, MAPS, MOMENTS, POOLED, Readout
from ifr_jax.core.shapes import Features
from ifr_jax.errors import check_choice
from ifr_jax.features.forward import features_of
from ifr_jax.features.layout import Layout
from ifr_jax.features.views import View, augmentation_step
from ifr_jax.runtime.blocks import at_fixed_size
from ifr_jax.runtime.devices import local_mesh, over_devices, replicate, spread
from ifr_jax.runtime.memory import Budget, bytes_of, working_bytes
from ifr_jax.runtime.policy import device_policy
from ifr_jax.runtime.precision import (
    BACKBONE_PRECISIONS,
    BFLOAT16,
    MIXED,
    PRECISION,
    cast_floats,
    with_mixed_convolutions,
)
from ifr_jax.runtime.threads import num_threads

_ALWAYS = (POOLED, MOMENTS, MAPS)
"""These cost almost nothing beside the backbone, so one compiled program serves for any of them."""

_FINGERPRINT_LENGTH = 32
_USUAL_SIZE = 224  # Beyond it, a batch has no more pixels than at this size.
_TRIAL_IMAGES = 8
_BATCHES_ON_HOST = 8  # Being decoded, waiting, stacked, and on their way to the cache.


class Embedder:
    """A backbone, with what identifies and shapes its features. Each of those is computed when first asked for.

    Attributes:
        precision: One of `BACKBONE_PRECISIONS`. Features are float32 with any.
        layout: From a readout to its `Layout`.
    """

    def __init__(self, backbone: Backbone, precision: str = PRECISION, budget: Budget | None = None) -> None:
        check_choice("precision", precision, BACKBONE_PRECISIONS)
        self.backbone, self.preprocessing, self.precision = backbone, backbone.preprocessing, precision
        self.budget = budget or Budget.of()
        self.layout = functools.cache(lambda readout: Layout.of(readout, self.output_shapes))
        self._mesh = local_mesh()

    @functools.cached_property
    def output_shapes(self) -> Outputs:
        return self.backbone.output_shapes()

    @functools.cached_property
    def weights_hash(self) -> str:
        return weights_hash(self.backbone)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the backbone's outputs, other than the image."""
        identity = (outputs_program(self.backbone), self.weights_hash, self.preprocessing, self.precision)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:_FINGERPRINT_LENGTH]

    @functools.cached_property
    def batch_size(self) -> int:
        """The images in one call, over all devices: as many as the policy and both budgets allow."""
        size, policy = self.preprocessing.image_size, device_policy()
        pixels = input_shapes(self.preprocessing, self._mesh.size * _TRIAL_IMAGES)
        on_host = bytes_of(pixels) // _TRIAL_IMAGES + self._mesh.size * bytes_of(self.output_shapes.maps)
        most: float = policy.images_per_batch * min(1, _USUAL_SIZE / size) ** 2
        most = min(most, policy.positions_per_batch / math.prod(self.output_shapes.maps.shape[1:3]))
        most = min(most, self.budget.host / (_BATCHES_ON_HOST * on_host))
        if policy.measures_backbone or self.budget.is_strict:
            trial = embedding_step(self._mesh, _ALWAYS, self.precision).lower(self._on_devices, pixels).compile()
            most = min(most, self.budget.device / num_threads() / (working_bytes(trial) / _TRIAL_IMAGES))
        # A power of two, so that a little more or less memory compiles nothing anew.
        return self._mesh.size * 2 ** (max(1, int(most)).bit_length() - 1)

    @functools.cached_property
    def _on_devices(self) -> Backbone:
        if self.precision == BFLOAT16:
            return replicate(cast_floats(self.backbone, jnp.bfloat16), self._mesh)
        if self.precision == MIXED:
            return replicate(with_mixed_convolutions(self.backbone), self._mesh)
        return replicate(self.backbone.for_device(self.preprocessing.image_size), self._mesh)

    def __call__(
        self,
        pixels: Sequence[Inputs],
        readouts: Sequence[Readout],
        view: View | None = None,
        hashes: Sequence[bytes] = (),
        *,
        singly: bool = False,
    ) -> list[Features]:
        """Returns each readout of resized pixels or bytes, in NumPy. A view needs the hashes of their contents.

        Images go in batches of `batch_size`, or `singly`: one to each device.
        """
        extra = sorted(set(readouts) - set(_ALWAYS), key=lambda readout: readout.name)
        computed = (IMAGES,) if set(readouts) == {IMAGES} else (*_ALWAYS, *extra)
        step = embedding_step(self._mesh, computed, self.precision)

        def embed(batch: tuple[np.ndarray | None, Inputs]) -> list[Features]:
            seeds, images = spread(batch, self._mesh)
            if view is not None:
                images = augmentation_step(self._mesh, view.augmentations)(None, (seeds, images))
            features = dict(zip(computed, step(self._on_devices, images), strict=True))
            return [features[readout] for readout in readouts]

        seeds = None if view is None else view.seeds(hashes)
        return at_fixed_size(embed, (seeds, stack_inputs(pixels)), self._mesh.size if singly else self.batch_size)


@functools.cache
def embedding_step(mesh: Mesh | AbstractMesh, readouts: tuple[Readout, ...], precision: str) -> jax.stages.Wrapped:
    """Returns the function from (backbone, pixels) to each readout."""
    dtype = jnp.bfloat16 if precision == BFLOAT16 else jnp.float32
    return over_devices(functools.partial(features_of, readouts=readouts, dtype=dtype), mesh, precision)
