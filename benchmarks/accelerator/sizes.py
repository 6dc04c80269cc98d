"""How much work each kind of device is given."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax

from ifr_jax.backbones.contract import Architecture
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture


class EpisodeShape(NamedTuple):
    """The classes of an episode, and each one's support images and queries."""

    ways: int
    shots: int
    queries: int


@dataclasses.dataclass(frozen=True)
class Size:
    """The work of one run. Within these limits, a row repeats its work for about `seconds`.

    Attributes:
        networks: Each backbone's architecture and image size.
        photograph: The width and height of the JPEGs.
        episode: Of those that are timed.
        max_steps: For methods that are timed with fewer steps than their default.
        seconds: For each figure.
        max_files: The most JPEGs that one figure reads.
        max_episodes: The most in one call of `evaluate`.
    """

    name: str
    networks: Mapping[str, tuple[Architecture, int]]
    photograph: tuple[int, int]
    episode: EpisodeShape
    max_steps: Mapping[str, int]
    seconds: float
    max_files: int
    max_episodes: int


ACCELERATOR = Size(
    name="accelerator",
    networks={
        "resnet18": (ResNetArchitecture("imagenet"), 168),
        "vit": (ViTArchitecture(), 224),
        "swin": (SwinArchitecture(), 224),
    },
    photograph=(500, 375),
    episode=EpisodeShape(ways=5, shots=5, queries=15),
    max_steps={},
    seconds=1.0,
    max_files=2048,
    max_episodes=600,
)

# A whole TSA episode takes two cores half a minute.
CPU = dataclasses.replace(
    ACCELERATOR, name="cpu", max_steps={"tsa": 4, "copa_tsa": 4, "dipa": 1, "finetune": 1}, seconds=1.5
)

TINY = Size(
    name="tiny",
    networks={
        "resnet18": (ResNetArchitecture("url", width=4), 48),
        "vit": (ViTArchitecture(width=24, depth=2, num_heads=3, mlp_width=40, patch_size=8, grid_size=4), 32),
        "swin": (SwinArchitecture(), 32),
    },
    photograph=(64, 48),
    episode=EpisodeShape(ways=3, shots=2, queries=4),
    max_steps=dict.fromkeys(("tsa", "copa_tsa", "dipa", "finetune"), 2),
    seconds=0.05,
    max_files=32,
    max_episodes=4,
)


def choose_size(is_tiny: bool) -> Size:
    if is_tiny:
        return TINY
    return CPU if jax.default_backend() == "cpu" else ACCELERATOR
