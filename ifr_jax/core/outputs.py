"""What one pass through a backbone gives."""

import jax.numpy as jnp
import optax
from flax import struct
from jaxtyping import Array, Float

_MIN_LENGTH = 1e-12


class Stage(struct.PyTreeNode):
    """A network's state at one depth.

    Attributes:
        maps: The maps after the stage's last block.
        summary: A vector for the whole image that the network itself keeps, such as a class token; or None.
        midway: The maps after the first half of the stage's blocks; or None for a stage of one block.

    Examples:
        >>> import numpy as np
        >>> from ifr_jax import backbones
        >>> tokens = np.zeros((2, 1 + 16, 8))
        >>> stage = backbones.Stage(tokens[:, 1:].reshape(2, 4, 4, 8), summary=tokens[:, 0])
        >>> backbones.Outputs(stage.maps, stage.summary, stages=(stage,)).pooling
        'embedding'
    """

    maps: Float[Array, "N h w c"]
    summary: Float[Array, "N e"] | None = None
    midway: Float[Array, "N h w c"] | None = None


class Outputs(struct.PyTreeNode):
    """All that one pass through a backbone gives. Every method takes this as its features.

    Under `jit`, what is left unread costs nothing.

    Attributes:
        maps: The last features that keep their positions, [N, H, W, C]. A transformer's are its patch tokens.
        embedding: The backbone's own vector for an image, such as a class token or a projection. It is None if that is
            the mean of the maps, if the `pooling` is "mean", or if there are `members`.
        stages: Any number of them, from the first to the last.
        images: The normalised input, or a tuple of the members'.
        members: For backbones that are joined, each one's own outputs, in the order named.

    Examples:
        >>> import jax.numpy as jnp
        >>> from ifr_jax import backbones
        >>> outputs = backbones.Outputs(maps=jnp.ones((2, 4, 4, 8)))
        >>> outputs.pooling, outputs.pooled.shape
        ('mean', (2, 8))
    """

    maps: Float[Array, "N H W C"]
    embedding: Float[Array, "N E"] | None = None
    stages: tuple[Stage, ...] = ()
    images: Float[Array, "N size size 3"] | tuple[Array, ...] | None = None
    members: tuple["Outputs", ...] = ()

    @property
    def pooled(self) -> Float[Array, "N E"]:
        """One vector for each image: the embedding, or else the mean of the maps.

        With members, it is theirs side by side, each of unit length.
        """
        if self.members:
            vectors = [member.pooled for member in self.members]
            return jnp.hstack([x / optax.safe_norm(x, _MIN_LENGTH, axis=1, keepdims=True) for x in vectors])
        return self.maps.mean(axis=(1, 2)) if self.embedding is None else self.embedding

    @property
    def pooling(self) -> str:
        """What `pooled` is: "embedding" or "mean"; or with members each one's, as in "mean+embedding"."""
        if self.members:
            return "+".join(member.pooling for member in self.members)
        return "mean" if self.embedding is None else "embedding"
