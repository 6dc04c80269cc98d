"""Each backbone's images a second, from pixels in memory, and the seconds that its first call takes to compile."""

import argparse
import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from benchmarks.backbone_accuracy import BACKBONES
from benchmarks.speed.embedding import embedded
from benchmarks.timing import medians, seconds
from ifr_jax import load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.registry import create, trainable_architectures
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Representation
from ifr_jax.runtime.compilation import draw_weights
from ifr_jax.runtime.devices import num_threads

RANDOM = {name: trainable_architectures()[name] for name in ("swin", "resnet12", "conv4")}
RANDOM["convnext"] = ConvNeXtArchitecture()
_ROUND_SECONDS = 1


def backbone_of(name: str, size: int | None) -> Backbone:
    if name not in RANDOM:
        return load_backbone(name, image_size=size)
    usual = RANDOM[name].default_preprocessing()
    return draw_weights(lambda: create(RANDOM[name], dataclasses.replace(usual, image_size=size or usual.image_size)))


def report(name: str, sizes: Sequence[int | None]) -> None:
    """Times the sizes in turn, so that a change in the machine's load reaches all of them."""
    works, lines = [], []
    for size in sizes:
        embedder = Embedder(backbone_of(name, size))
        side, count = embedder.preprocessing.image_size, embedder.batch_size * num_threads()
        pixels = np.random.default_rng(0).integers(0, 256, (count, side, side, 3), np.uint8)
        embed = functools.partial(embedded, embedder, form=Representation.STAGES)
        first, later = (seconds(functools.partial(embed, pixels[:1])) for _ in range(2))
        pixels = np.concatenate([pixels] * int(1 + _ROUND_SECONDS / later))
        works.append(functools.partial(embed, pixels))
        lines.append((side, len(pixels), first - later))
    for (side, count, compilation), time in zip(lines, medians(*works, repeats=3), strict=True):
        print(f"{name}, {side} px: {count / time:.1f} images a second; compiled in {compilation:.1f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", default=[*BACKBONES, *RANDOM])
    parser.add_argument("--sizes", nargs="+", type=int, default=[None], help="by default, each backbone's own")
    flags = parser.parse_args()
    for name in flags.backbones:
        report(name, flags.sizes)


if __name__ == "__main__":
    main()
