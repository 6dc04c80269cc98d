"""Backbones, from resized pixels in memory."""

import functools
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import torch
from flax import nnx

from benchmarks.speed.episode import default_backbone
from benchmarks.speed.rivals import Rival, resnet_rivals, transformer_rivals
from benchmarks.timing import Row, medians, seconds
from ifr_jax import load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.hub import SHORT_NAMES
from ifr_jax.backbones.models.resnet import STEMS, ResNet18, ResNetArchitecture
from ifr_jax.core.outputs import Features
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Readout, Representation
from ifr_jax.runtime.devices import chunks, in_threads, num_threads

RESNET_50 = "timm/resnet50.a1_in1k"
TRANSFORMERS = {"DINOv2-small": SHORT_NAMES["accurate"], "SigLIP-base": SHORT_NAMES["best"]}
BATCH_SIZES = (2, 8, 32)


def embedded(embedder: Embedder, pixels: np.ndarray, form: Readout) -> Features:
    """Embeds as the evaluator does, with a batch in flight on each core."""
    batches = in_threads(lambda x: embedder(x, (form,))[0], chunks(pixels, embedder.batch_size), num_threads())
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def compare(name: str, backbone: Backbone, rivals: Mapping[str, Rival], count: int) -> Row:
    """Checks that all give the same maps. The baseline is the quickest rival, at the best of `BATCH_SIZES`."""
    embedder, size = Embedder(backbone), backbone.preprocessing.image_size
    pixels = np.random.default_rng(0).random((count, size, size, 3), np.float32)
    images = torch.tensor(backbone.preprocessing.normalise(pixels)).permute(0, 3, 1, 2)

    def theirs(rival: Rival, batch_size: int) -> np.ndarray:
        return np.concatenate([rival(batch) for batch in images.split(batch_size)])

    compilation = seconds(lambda: embedded(embedder, pixels[:1], Representation.MAPS))
    found = embedded(embedder, pixels, Representation.MAPS)
    for rival in rivals.values():
        expected = theirs(rival, 8)
        np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4 * np.abs(expected).max())
    works = (functools.partial(theirs, rival, size) for rival in rivals.values() for size in BATCH_SIZES)
    ours, *others = medians(lambda: embedded(embedder, pixels, Representation.MAPS), *works, repeats=5)
    best = np.reshape(others, (len(rivals), -1)).min(axis=1) / count
    notes = [f"{rival} {time:.3g}" for rival, time in zip(rivals, best, strict=True)]
    note = "; ".join([*notes, f"first call {compilation:.0f} s"])
    return Row(f"{name}, an image of {size} px", best.min(), ours / count, note)


def rows() -> Iterator[Row]:
    url = ResNet18(ResNetArchitecture("url"), STEMS["url"].preprocessing, rngs=nnx.Rngs(0))
    for backbone, count in ((default_backbone(), 128), (url, 128), (load_backbone(RESNET_50), 32)):
        yield compare(str(backbone.architecture), backbone, resnet_rivals(backbone), count)
    for name, hub_id in TRANSFORMERS.items():
        backbone = load_backbone(hub_id)
        yield compare(name, backbone, transformer_rivals(hub_id, backbone), 32)
