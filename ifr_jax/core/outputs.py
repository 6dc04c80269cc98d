"""What one pass through a backbone gives."""

from flax import struct
from jaxtyping import Array, Float


class Stage(struct.PyTreeNode):
    """The network's state at one depth.

    Attributes:
        maps: After the stage's last block.
        summary: A vector for the whole image that the network itself keeps, such as a class token; or None.
        midway: The maps after the first half of the stage's blocks; or None for a stage of one block.
    """

    maps: Float[Array, "N h w c"]
    summary: Float[Array, "N e"] | None = None
    midway: Float[Array, "N h w c"] | None = None


class Outputs(struct.PyTreeNode):
    """All that anyone reads of a backbone. Under `jit`, what is left unread costs nothing.

    Attributes:
        maps: The last features that keep their positions.
        embedding: The backbone's own vector for an image, such as a class token or a projection. It is None if
            that is the mean of the maps, or if the run's `pooling` is "mean".
        stages: From the first to the last. There may be any number, or none.
        images: The normalised input.
    """

    maps: Float[Array, "N H W C"]
    embedding: Float[Array, "N E"] | None = None
    stages: tuple[Stage, ...] = ()
    images: Float[Array, "N size size 3"] | None = None

    @property
    def pooled(self) -> Float[Array, "N E"]:
        """One vector for each image: the embedding, or else the mean of the maps."""
        return self.maps.mean(axis=(1, 2)) if self.embedding is None else self.embedding
