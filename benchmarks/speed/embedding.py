"""Backbones, from resized pixels in memory."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
import torch
import transformers
from flax import nnx

from benchmarks.backbone_baseline import FoldedResNet
from benchmarks.speed.episode import channels_last, default_backbone, torch_weights
from benchmarks.timing import Row, medians, seconds
from ifr_jax import load_backbone
from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.models.resnet import STEMS, ResNet18, ResNetArchitecture
from ifr_jax.core.shapes import Features
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import Readout, Representation
from ifr_jax.runtime.threads import chunks, in_threads, num_threads

DINO = "facebook/dinov2-small"


def embedded(embedder: Embedder, pixels: np.ndarray, form: Readout) -> Features:
    """Embeds as the evaluator does, with a batch in flight on each core."""
    batches = in_threads(lambda x: embedder(x, (form,))[0], chunks(pixels, embedder.batch_size), num_threads())
    return jax.tree.map(lambda *parts: np.concatenate(parts), *batches)


def compare(name: str, backbone: Backbone, network: Callable[[torch.Tensor], torch.Tensor], count: int) -> Row:
    """Gives PyTorch the best of three batch sizes, and checks that both sides give the same maps."""
    embedder, size = Embedder(backbone), backbone.preprocessing.image_size
    pixels = np.random.default_rng(0).random((count, size, size, 3), np.float32)
    images = torch.tensor(backbone.preprocessing.normalise(pixels)).permute(0, 3, 1, 2)

    @torch.inference_mode()
    def theirs(batch_size: int) -> np.ndarray:
        return channels_last(torch.cat([network(batch) for batch in images.split(batch_size)]))

    compilation = seconds(lambda: embedded(embedder, pixels[:1], Representation.MAPS))
    expected = theirs(8)
    found = embedded(embedder, pixels, Representation.MAPS)
    np.testing.assert_allclose(found.reshape(expected.shape), expected, atol=1e-4 * np.abs(expected).max())
    works = (functools.partial(theirs, batch_size) for batch_size in (2, 8, 32))
    ours, *others = medians(lambda: embedded(embedder, pixels, Representation.MAPS), *works, repeats=5)
    return Row(f"{name}, an image of {size} px", min(others) / count, ours / count, f"First call {compilation:.0f} s")


def rows() -> Iterator[Row]:
    url = ResNet18(ResNetArchitecture("url"), STEMS["url"].preprocessing, rngs=nnx.Rngs(0))
    for backbone in (default_backbone(), url):
        yield compare(str(backbone.architecture), backbone, FoldedResNet(torch_weights(backbone)), 128)
    dino = transformers.AutoModel.from_pretrained(DINO)
    yield compare("DINOv2-small", load_backbone(DINO), lambda x: dino(x).last_hidden_state[:, 1:].mT[..., None], 32)
