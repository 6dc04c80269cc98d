"""How one image's features lie in the cache."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ifr_jax.backbones.saved_form import program_hash
from ifr_jax.core.outputs import Outputs
from ifr_jax.core.readouts import Readout
from ifr_jax.core.shapes import Features
from ifr_jax.errors import InputError

_STORED_TYPE = "<f4"


class Layout(NamedTuple):
    """One readout of one backbone.

    Attributes:
        shapes: One image's features, as a pytree of shapes.
        kind: The readout's name and version, and a hash of its program, so that an edited one is computed again.
    """

    shapes: Features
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

    def pack(self, features: Features) -> list[bytes]:
        """Returns all of each image's values."""
        rows = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(features)], axis=1)
        return [row.tobytes() for row in rows.astype(_STORED_TYPE)]

    def unpack(self, entries: Sequence[bytes]) -> Features:
        """Undoes `pack`."""
        rows = np.frombuffer(b"".join(entries), _STORED_TYPE).reshape(len(entries), -1)
        leaves, structure = jax.tree.flatten(self.shapes)
        pieces = np.split(rows, np.cumsum([leaf.size for leaf in leaves[:-1]], dtype=int), axis=1)
        shaped = (x.reshape(-1, *leaf.shape[1:]) for x, leaf in zip(pieces, leaves, strict=True))
        return jax.tree.unflatten(structure, shaped)
