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
from jax.typing import DTypeLike

from ifr_jax.backbones.architectures import Pretrained
from ifr_jax.backbones.backbone import Backbone
from ifr_jax.backbones.preprocessing import Preprocessing
from ifr_jax.backbones.resnet import ResNet18
from ifr_jax.backbones.tensors import to_tensors
from ifr_jax.core.adaptable import tuned
from ifr_jax.core.errors import InputError, check_choice
from ifr_jax.core.method import AUGMENTATIONS, Needs
from ifr_jax.core.representations import Features, Representation
from ifr_jax.core.stages import Stages
from ifr_jax.data.augmentation import augment
from ifr_jax.features.execution import PRECISION, local_mesh, on_cpu, over_devices, spread
from ifr_jax.storage.arrays import digest

_DTYPES = {PRECISION: jnp.float32, "bfloat16": jnp.bfloat16}
_ALWAYS = (Representation.POOLED, Representation.MOMENTS, Representation.MAPS)
"""These cost almost nothing beside the backbone, so one compiled program serves for any of them."""
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 16, 256
_LARGE_IMAGE_SIZE = 224  # Past this, batches shrink so as to hold no more pixels.


class View(NamedTuple):
    """Which augmented copy of an image. With the image's content, it decides every random draw."""

    seed: int
    number: int
    augmentations: tuple[str, ...]


def views_of(needs: Needs, seed: int) -> list[View]:
    """Returns the views of each support image that a method needs."""
    names = tuple(name for name in AUGMENTATIONS if name in needs.augmentations)
    return [View(seed, number, names) for number in range(needs.num_views)]


class Layout(NamedTuple):
    """One image's features in some representation, as a pytree of shapes, and a hash of the program that makes them.

    The program tells apart modules that do different things with the same weights.
    """

    shapes: Features
    program: str

    def pack(self, features: Features) -> np.ndarray:
        """Returns all of each image's values as one row."""
        return np.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(features)], axis=1)

    def unpack(self, rows: np.ndarray) -> Features:
        """Undoes `pack`."""
        leaves, structure = jax.tree.flatten(self.shapes)
        pieces = np.split(rows, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int), axis=1)
        shaped = (x.reshape(-1, *leaf.shape[1:]) for x, leaf in zip(pieces, leaves, strict=True))
        return jax.tree.unflatten(structure, shaped)


class Embedder:
    """A backbone, with what identifies and shapes its features. Each of those is computed when first asked for.

    Attributes:
        precision: With "bfloat16", the backbone's weights and activations are rounded to that. Features are float32.
        layout: From a representation to its `Layout`.
    """

    def __init__(self, backbone: Backbone, precision: str = PRECISION) -> None:
        check_choice("precision", precision, _DTYPES)
        if not (isinstance(backbone, nnx.Module) and isinstance(getattr(backbone, "preprocessing", 0), Preprocessing)):
            raise InputError(
                f"A {type(backbone).__name__} is not a backbone; give a name, a path, or a Flax NNX module whose "
                "`preprocessing` is an ifr_jax.Preprocessing."
            )
        self.backbone, self.preprocessing, self.precision = backbone, backbone.preprocessing, precision
        self._mesh = local_mesh()
        size = self.preprocessing.image_size
        most = _CPU_BATCH_SIZE if on_cpu() else _ACCELERATOR_BATCH_SIZE
        self.batch_size = self._mesh.size * max(1, min(most, most * _LARGE_IMAGE_SIZE**2 // size**2))
        self.layout = functools.cache(self._layout)

    @functools.cached_property
    def weights_hash(self) -> str:
        return digest(to_tensors(self.backbone))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides the features, other than the image."""
        identity = (self.layout(Representation.MAPS).program, self.weights_hash, self.preprocessing, self.precision)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:32]

    @functools.cached_property
    def _placed(self) -> Backbone:
        def rounded(x: jax.Array) -> jax.Array:
            return jnp.asarray(x, _DTYPES[self.precision]) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

        exact = self.precision == PRECISION
        backbone = (
            tuned(self.backbone, self.preprocessing.image_size) if exact else jax.tree.map(rounded, self.backbone)
        )
        return jax.device_put(backbone, NamedSharding(self._mesh, PartitionSpec()))

    def _layout(self, representation: Representation) -> Layout:
        size = self.preprocessing.image_size
        pixels = jax.ShapeDtypeStruct((1, size, size, 3), jnp.float32)
        lowered = jax.jit(features_of, static_argnums=2).lower(self.backbone, pixels, (representation,))
        return Layout(lowered.out_info[0], hashlib.sha256(lowered.as_text().encode()).hexdigest()[:16])

    def __call__(
        self,
        pixels: Sequence[np.ndarray],
        representations: tuple[Representation, ...],
        view: View | None = None,
        hashes: Sequence[bytes] = (),
    ) -> list[Features]:
        """Embeds up to `batch_size` resized images in each representation. A view needs their contents' hashes."""
        # A short batch is filled by repetition, so that there is only one shape to compile.
        filled = np.arange(self.batch_size) % len(pixels)
        batch = spread(np.stack(pixels)[filled], self._mesh)
        if view is not None:
            digests = [hashlib.sha256(f"{view.seed} {view.number} ".encode() + h).digest()[:8] for h in hashes]
            seeds = np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)[filled]
            batch = augmentation_step(self._mesh, view.augmentations)(None, (spread(seeds, self._mesh), batch))
        runs_backbone = representations != (Representation.IMAGES,)
        forms = tuple(sorted({*_ALWAYS, *representations})) if runs_backbone else representations
        features = embedding_step(self._mesh, forms, _DTYPES[self.precision])(self._placed, batch)
        return jax.tree.map(lambda x: np.asarray(x)[: len(pixels)], [features[forms.index(r)] for r in representations])


@functools.cache
def augmentation_step(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> jax.stages.Wrapped:
    """Returns the function from (None, (seeds [N, 2], pixels)) to augmented pixels."""

    def step(_: None, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
        seeds, pixels = batch
        keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        return jax.vmap(functools.partial(augment, names=names))(keys, pixels)

    return over_devices(step, mesh)


@functools.cache
def embedding_step(
    mesh: Mesh | AbstractMesh, representations: tuple[Representation, ...], dtype: DTypeLike
) -> jax.stages.Wrapped:
    """Returns the function from (backbone, pixels) to features in each representation."""
    return over_devices(functools.partial(features_of, representations=representations, dtype=dtype), mesh)


def features_of(
    backbone: Backbone, pixels: jax.Array, representations: tuple[Representation, ...], dtype: DTypeLike | None = None
) -> list[Features]:
    """Returns the features of resized pixels from 0 to 1, in each representation. The backbone's input has `dtype`."""
    images = backbone.preprocessing.normalise(pixels)
    output, stages = _outputs(backbone, images.astype(dtype or images.dtype), Representation.STAGES in representations)
    if getattr(output, "ndim", None) not in (2, 4):
        found = f"shape {output.shape}" if hasattr(output, "shape") else f"a {type(output).__name__}"
        raise InputError(f"A backbone must return maps [N, H, W, C] or vectors [N, C], not {found}.")
    maps = (output[:, None, None] if output.ndim == 2 else output).astype(pixels.dtype)

    def one(representation: Representation) -> Features:
        if representation == Representation.STAGES and stages is not None:
            return jax.tree.map(lambda x: x.astype(pixels.dtype), stages)
        return images if representation == Representation.IMAGES else representation.of(maps)

    return [one(representation) for representation in representations]


def _outputs(backbone: Backbone, images: jax.Array, with_stages: bool) -> tuple[jax.Array, Stages | None]:
    """Returns the backbone's output and, if it is one of ours and they are wanted, its stages, from one pass."""
    if not (with_stages and isinstance(backbone, Pretrained)):
        return backbone(images), None
    if isinstance(backbone, ResNet18):  # The compiler merges two passes of a transformer, but not of a tuned ResNet.
        return (blocks := backbone.block_outputs(images))[-1], Stages.of_blocks(blocks)
    return backbone(images), backbone.stages(images)
