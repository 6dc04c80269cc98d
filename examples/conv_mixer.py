"""A new backbone family: a small ConvMixer, and how its weights files load.

A model's folder holds `model.safetensors`, and a `config.json` such as
`{"model_type": "conv_mixer", "dim": 64, "depth": 4, "image_size": 32}`.
"""

import dataclasses

import jax
from flax import nnx

from ifr_jax import Preprocessing, backbones


@dataclasses.dataclass(frozen=True)
class ConvMixerArchitecture(backbones.Architecture):
    width: int = 64
    depth: int = 4
    patch_size: int = 4

    @property
    def size_step(self) -> int:
        return self.patch_size


@backbones.register_network(ConvMixerArchitecture)
class ConvMixer(backbones.Backbone):
    """Embeds patches, then mixes positions and channels in turn. Its embedding is a projection of the mean."""

    def __init__(self, architecture: ConvMixerArchitecture, preprocessing: Preprocessing, *, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, preprocessing)
        width, patch, blocks = architecture.width, architecture.patch_size, range(architecture.depth)
        self.patches = nnx.Conv(3, width, (patch, patch), strides=patch, rngs=rngs)
        self.spatial = nnx.List([nnx.Conv(width, width, (3, 3), feature_group_count=width, rngs=rngs) for _ in blocks])
        self.channel = nnx.List([nnx.Linear(width, width, rngs=rngs) for _ in blocks])
        self.projection = nnx.Linear(width, width // 2, rngs=rngs)

    def _outputs(self, images: jax.Array) -> backbones.Outputs:
        maps, stages = self.patches(images), []
        for spatial, channel in zip(self.spatial, self.channel, strict=True):
            maps = maps + nnx.gelu(spatial(maps))
            maps = nnx.gelu(channel(maps))
            stages.append(backbones.Stage(maps))
        embedding = self.projection(maps.mean(axis=(1, 2)))
        return backbones.Outputs(maps, embedding, tuple(stages))


@backbones.register_family("ConvMixer", config={"model_type": "conv_mixer"})
def read_conv_mixer(weights: backbones.Weights) -> backbones.Checkpoint:
    """The file's tensors have the names of the layers above. Rename them here if yours do not."""
    architecture = ConvMixerArchitecture(width=weights.config["dim"], depth=weights.config["depth"])
    facts = backbones.Facts(Preprocessing(weights.config["image_size"]))
    return backbones.Checkpoint(weights.tensors, architecture, facts)
