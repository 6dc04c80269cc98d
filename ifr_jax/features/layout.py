"""How one image's features lie in the cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.backbones.saved_form import program_hash
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.readouts import Readout
from ifr_jax.core.shapes import Features
from ifr_jax.errors import InputError

STORED_TYPE = np.dtype("<f4")


@dataclasses.dataclass(frozen=True)
class Layout:
    """One readout of one backbone.

    Attributes:
        shapes: One image's features, as a pytree of shapes.
        kind: The readout's name and version, and a hash of its program, so that an edited one is computed again.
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
