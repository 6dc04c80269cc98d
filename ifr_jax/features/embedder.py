"""Runs a backbone over batches of images, or of their augmented views, on all local devices."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import Inputs, as_fractions, input_shapes, stack_inputs
from ifr_jax.backbones.saving import outputs_program, program_hash, weights_hash
from ifr_jax.core.method import AUGMENTATIONS, Needs
from ifr_jax.core.outputs import IMAGES, MAPS, MOMENTS, POOLED, Features, Outputs, Readout
from ifr_jax.data.augmentation import SYMMETRIES, augment
from ifr_jax.errors import InputError, check_choice
from ifr_jax.runtime.devices import (
    Budget,
    bytes_of,
    device_policy,
    local_mesh,
    num_threads,
    over_devices,
    replicate,
    spread,
    working_bytes,
)
from ifr_jax.runtime.kernels import at_fixed_size
from ifr_jax.runtime.precision import (
    BACKBONE_PRECISIONS,
    BFLOAT16,
    MIXED,
    PRECISION,
    cast_floats,
    usable_precision,
    with_mixed_convolutions,
)

STORED_TYPE = np.dtype("<f4")

_ALWAYS = (POOLED, MOMENTS, MAPS)  # These cost almost nothing beside the backbone, so one program serves for any.
_FINGERPRINT_LENGTH = 32
_USUAL_SIZE = 224  # Beyond it, a batch has no more pixels than at this size.
_TRIAL_IMAGES, _FEW = 8, 4
_BATCHES_ON_HOST = 8  # Being decoded, waiting, stacked, and on their way to the cache.
_SEED_BYTES = 8


def features_of(
    backbone: Backbone, pixels: Inputs, readouts: Sequence[Readout], dtype: DTypeLike | None = None
) -> list[Features]:
    """The pure function from resized pixels to each readout, in one pass. Only the backbone computes in `dtype`."""
    images = backbone.preprocessing.normalise(jax.tree.map(as_fractions, pixels))
    outputs = backbone.outputs(images if dtype is None else jax.tree.map(lambda x: x.astype(dtype), images))
    outputs = cast_floats(outputs, jnp.result_type(*jax.tree.leaves(images))).replace(images=images)
    return [readout.read(outputs) for readout in readouts]


@dataclasses.dataclass(frozen=True)
class Layout:
    """How one readout's features of an image are flattened into a row, in the cache and on the device.

    Attributes:
        shapes: One image's features, as a pytree of shapes.
        kind: Its name in the cache. It has a hash of the readout's program, so that an edited one is computed again.
    """

    shapes: Features = dataclasses.field(hash=False)
    kind: str

    @classmethod
    def of(cls, readout: Readout, output_shapes: Outputs) -> "Layout":
        """Traces a readout, and refuses one whose result the cache cannot hold."""
        shapes = jax.eval_shape(readout.read, output_shapes)
        leaves = jax.tree.leaves(shapes)
        if not leaves or not all(x.shape[:1] == (1,) and jnp.issubdtype(x.dtype, jnp.floating) for x in leaves):
            raise InputError(
                f"Readout {readout.name!r} must give floating-point arrays with a row for each image; "
                f"for one image of this backbone it gives {shapes}."
            )
        return cls(shapes, f"{readout.name} v{readout.version} {program_hash(readout.read, output_shapes)}")

    def for_images(self, *counts: int) -> Features:
        """Returns the shapes with other leading axes."""
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*counts, *x.shape[1:]), jnp.float32), self.shapes)

    @property
    def width(self) -> int:
        """The number of values in an image's row."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.shapes))

    def pack(self, features: Features) -> np.ndarray:
        """Returns a row of all of each image's values."""
        rows = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(features)], axis=1)
        return rows.astype(STORED_TYPE, copy=False)

    def unpack(self, rows: np.ndarray | jax.Array) -> Features:
        """Undoes `pack`, on the host or in a program. The rows may have several leading axes."""
        leaves, structure = jax.tree.flatten(self.shapes)
        pieces, start = [], 0
        for leaf in leaves:
            pieces.append(rows[..., start : start + leaf.size].reshape(*rows.shape[:-1], *leaf.shape[1:]))
            start += leaf.size
        return jax.tree.unflatten(structure, pieces)


class View(NamedTuple):
    """Which augmented copy of an image. The copy is a pure function of this and the image's content."""

    seed: int
    number: int
    augmentations: tuple[str, ...]

    def seeds(self, hashes: Sequence[bytes]) -> np.ndarray:
        """Returns the two 32-bit words [N, 2] of each image's random key, given the hashes of their contents."""
        prefix = f"{self.seed} {self.number} ".encode()
        digests = [hashlib.sha256(prefix + content).digest()[:_SEED_BYTES] for content in hashes]
        return np.frombuffer(b"".join(digests), "<u4").reshape(-1, 2)

    def __str__(self) -> str:
        return f"view {self.number}, seed {self.seed}: {','.join(self.augmentations)}"


def views_of(needs: Needs, seed: int) -> list[View]:
    """Returns the views of each support image that a method needs."""
    names = tuple(name for name in AUGMENTATIONS if name in needs.augmentations)
    return [View(seed, number, names) for number in range(needs.num_views)]


class Embedder:
    """A backbone that embeds batches of images, and the hashes and shapes by which its features are cached.

    Attributes:
        precision: One of `BACKBONE_PRECISIONS`. Features are float32 with any.
        layout: From a readout to its `Layout`.
        is_interactive: Whether a few images go singly, which costs a second program and spares each call its padding.
    """

    def __init__(self, backbone: Backbone, precision: str = PRECISION, budget: Budget | None = None) -> None:
        check_choice("precision", precision, BACKBONE_PRECISIONS)
        self.backbone, self.preprocessing, self.precision = (
            backbone,
            backbone.preprocessing,
            usable_precision(precision),
        )
        self.budget = budget or Budget.of()
        self.layout = functools.cache(self._layout)
        self._mesh, self.is_interactive = local_mesh(), False

    def _layout(self, readout: Readout) -> Layout:
        if readout == IMAGES and not self.backbone.is_exact:
            raise InputError("A method that tunes the backbone cannot use its quick form; leave out the :quick.")
        return Layout.of(readout, self.output_shapes)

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
        return replicate(at_precision(self.backbone, self.precision), self._mesh)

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
        if view is not None and (symmetry := SYMMETRIES.get(",".join(view.augmentations))):
            pixels, view = jax.tree.map(symmetry, list(pixels)), None

        def embed(batch: tuple[np.ndarray | None, Inputs]) -> list[Features]:
            seeds, images = spread(batch, self._mesh)
            if view is not None:
                images = augmentation_step(self._mesh, view.augmentations)(None, (seeds, images))
            features = dict(zip(computed, step(self._on_devices, images), strict=True))
            return [features[readout] for readout in readouts]

        singly |= self.is_interactive and len(pixels) <= min(_FEW, self.batch_size // 2)
        seeds = None if view is None else view.seeds(hashes)
        return at_fixed_size(embed, (seeds, stack_inputs(pixels)), self._mesh.size if singly else self.batch_size)


def at_precision(backbone: Backbone, precision: str) -> Backbone:
    """Returns the form of a backbone that `embedding_step` takes."""
    if precision == BFLOAT16:
        return cast_floats(backbone, jnp.bfloat16)
    if precision == MIXED:
        return with_mixed_convolutions(backbone)
    return backbone.for_device(backbone.preprocessing.image_size)


@functools.cache
def embedding_step(mesh: Mesh | AbstractMesh, readouts: tuple[Readout, ...], precision: str) -> jax.stages.Wrapped:
    """Returns the function from (backbone, pixels) to each readout."""
    dtype = jnp.bfloat16 if precision == BFLOAT16 else jnp.float32
    return over_devices(functools.partial(features_of, readouts=readouts, dtype=dtype), mesh, precision)


@functools.cache
def augmentation_step(mesh: Mesh | AbstractMesh, names: tuple[str, ...]) -> jax.stages.Wrapped:
    """Returns the function from (None, (seeds [N, 2], pixels)) to augmented pixels.

    The members of a joint backbone share an image's key, so each has the same flip and colours, and the same part of
    its own square.
    """

    def step(_: None, batch: tuple[jax.Array, Inputs]) -> Inputs:
        seeds, pixels = batch
        keys = jax.random.wrap_key_data(seeds, impl="threefry2x32")
        augment_each = jax.vmap(functools.partial(augment, names=names))
        return jax.tree.map(lambda own: augment_each(keys, as_fractions(own)), pixels)

    return over_devices(step, mesh)
