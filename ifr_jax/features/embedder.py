"""Runs a backbone over batches of images, or of their augmented views."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.backbones.resnet import ResNet18
from ifr_jax.backbones.tensors import digest, to_tensors
from ifr_jax.core.representations import Features, Representation
from ifr_jax.data.augmentation import augment
from ifr_jax.features.execution import PRECISION, on_cpu

_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 16, 256
_LARGE_IMAGE_SIZE = 224  # Past this, batches shrink so as to hold no more pixels.


class View(NamedTuple):
    """Which augmented copy of an image. With the image's content, it decides every random draw."""

    seed: int
    number: int
    augmentations: tuple[str, ...]


class Embedder:
    """A backbone, with what identifies and shapes its features."""

    def __init__(self, backbone: ResNet18) -> None:
        self._backbone = backbone
        self.preprocessing = backbone.preprocessing
        self.weights_hash = digest(to_tensors(backbone))
        size = self.preprocessing.image_size
        most = _CPU_BATCH_SIZE if on_cpu() else _ACCELERATOR_BATCH_SIZE
        self.batch_size = max(1, min(most, most * _LARGE_IMAGE_SIZE**2 // size**2))
        one_image = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
        self.map_shape: tuple[int, ...] = jax.eval_shape(lambda model, x: model(x), backbone, one_image).shape[1:]

    @property
    def fingerprint(self) -> str:
        """A hash of all that decides the features, other than the image."""
        identity = (type(self._backbone).__qualname__, self.weights_hash, self.preprocessing, PRECISION)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    def __call__(
        self,
        pixels: Sequence[np.ndarray],
        hashes: Sequence[bytes],
        view: View | None,
        representations: tuple[Representation, ...],
    ) -> list[Features]:
        """Embeds up to `batch_size` resized images, whose contents have these hashes, in each representation."""
        # A short batch is filled by repetition, so that there is only one shape to compile.
        filled = np.arange(self.batch_size) % len(pixels)
        batch = np.stack(pixels)[filled]
        if view is not None:
            seeds = [hashlib.sha256(f"{view.seed} {view.number} ".encode() + h).digest()[:8] for h in hashes]
            batch = _augment(np.frombuffer(b"".join(seeds), "<u4").reshape(-1, 2)[filled], batch, view.augmentations)
        features = _embed(self._backbone, batch, representations)
        return jax.tree.map(lambda x: np.asarray(x)[: len(pixels)], features)


@functools.partial(jax.jit, static_argnames="names")
def _augment(seeds: jax.Array, pixels: jax.Array, names: tuple[str, ...]) -> jax.Array:
    keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
    with jax.default_matmul_precision(PRECISION):
        return jax.vmap(functools.partial(augment, names=names))(keys, pixels)


@functools.partial(jax.jit, static_argnames="representations")
def _embed(backbone: ResNet18, pixels: jax.Array, representations: tuple[Representation, ...]) -> list[Features]:
    with jax.default_matmul_precision(PRECISION):
        maps = backbone(backbone.preprocessing.normalise(pixels))
    return [representation.of(maps) for representation in representations]
