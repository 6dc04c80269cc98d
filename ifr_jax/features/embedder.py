"""Runs a backbone over batches of images, or of their augmented views, on all local devices."""

import functools
import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from ifr_jax.backbones.backbone import Backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.tensors import digest, to_tensors
from ifr_jax.core.errors import InputError
from ifr_jax.core.representations import Features, Representation
from ifr_jax.data.augmentation import augment
from ifr_jax.features.execution import PRECISION, local_mesh, on_cpu, over_devices

_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 16, 256
_LARGE_IMAGE_SIZE = 224  # Past this, batches shrink so as to hold no more pixels.


class View(NamedTuple):
    """Which augmented copy of an image. With the image's content, it decides every random draw."""

    seed: int
    number: int
    augmentations: tuple[str, ...]


class Embedder:
    """A backbone, with what identifies and shapes its features.

    Attributes:
        fingerprint: A hash of all that decides the features, other than the image.
    """

    def __init__(self, backbone: Backbone) -> None:
        if not (isinstance(backbone, nnx.Module) and isinstance(getattr(backbone, "preprocessing", 0), Preprocessing)):
            raise InputError(
                f"A {type(backbone).__name__} is not a backbone; give a name, a path, or a Flax NNX module whose "
                "`preprocessing` is an ifr_jax.Preprocessing."
            )
        self.preprocessing = backbone.preprocessing
        self.weights_hash = digest(to_tensors(backbone))
        self._mesh = local_mesh()
        self._backbone = jax.device_put(backbone, NamedSharding(self._mesh, PartitionSpec()))
        size = self.preprocessing.image_size
        most = _CPU_BATCH_SIZE if on_cpu() else _ACCELERATOR_BATCH_SIZE
        self.batch_size = self._mesh.size * max(1, min(most, most * _LARGE_IMAGE_SIZE**2 // size**2))

        # The program's text tells apart modules that do different things with the same weights.
        lowered = jax.jit(_maps).lower(backbone, jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32))
        self.map_shape: tuple[int, ...] = lowered.out_info.shape[1:]
        identity = (lowered.as_text(), self.weights_hash, self.preprocessing, PRECISION)
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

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
            digests = [hashlib.sha256(f"{view.seed} {view.number} ".encode() + h).digest()[:8] for h in hashes]
            seeds = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)[filled]
            batch = augmentation_step(self._mesh, view.augmentations)(None, (seeds, batch))
        features = embedding_step(self._mesh, representations)(self._backbone, batch)
        return jax.tree.map(lambda x: np.asarray(x)[: len(pixels)], features)


@functools.cache
def augmentation_step(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> jax.stages.Wrapped:
    """Returns the function from (None, (seeds [N, 2], pixels)) to augmented pixels."""

    def step(_: None, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        seeds, pixels = batch
        keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        return jax.vmap(functools.partial(augment, names=names))(keys, pixels)

    return over_devices(step, mesh)


@functools.cache
def embedding_step(mesh: Mesh | AbstractMesh, representations: tuple[Representation, ...]) -> jax.stages.Wrapped:
    """Returns the function from (backbone, pixels) to features in each representation."""

    def step(backbone: Backbone, pixels: jax.Array) -> list[Features]:
        maps = _maps(backbone, pixels)
        return [representation.of(maps) for representation in representations]

    return over_devices(step, mesh)


def _maps(backbone: Backbone, pixels: jax.Array) -> jax.Array:
    output = backbone(backbone.preprocessing.normalise(pixels))
    if getattr(output, "ndim", None) not in (2, 4):
        found = f"shape {output.shape}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise InputError(f"A backbone must return maps [N, H, W, C] or vectors [N, C], not {found}.")
    return (output[:, None, None] if output.ndim == 2 else output).astype(jnp.float32)
