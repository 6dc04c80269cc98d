"""Small inputs that several test files use."""

import dataclasses
import io
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from PIL import Image

from ifr_jax import Preprocessing, Queries, Support
from ifr_jax.backbones import Outputs, Stage
from ifr_jax.backbones.models.layers import Block, BlockDesign
from ifr_jax.fields import arrays_of
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime.kernels import for_learning_kernels

ROOT = Path(__file__).parents[1]
REFERENCE = ROOT / "tests" / "reference"
HEADS = np.load(REFERENCE / "heads.npz")
FEWTURE = np.load(REFERENCE / "fewture.npz")


class OneLayer(nnx.Module):
    def __init__(self, image_size=16, seed=0):
        self.preprocessing = Preprocessing(image_size, (0.5,) * 3, (0.5,) * 3, "bilinear")
        self.conv = nnx.Conv(3, 12, (8, 8), 8, rngs=nnx.Rngs(seed))

    def __call__(self, images):
        return nnx.relu(self.conv(images))


class TwoLayers(nnx.Module):
    """What TSA can adapt, for the maps of `random_episode` as images."""

    blocks_in_order = ()

    def __init__(self):
        self.layers = nnx.List([nnx.Conv(6, 6, (3, 3), rngs=nnx.Rngs(seed)) for seed in range(2)])

    def outputs(self, x):
        for layer in self.layers:
            x = nnx.tanh(layer(x))
        return Outputs(x)

    def for_device(self, image_size):
        return self

    def for_tuning(self, image_size):
        return for_learning_kernels(self)


class TwoBlocks(nnx.Module):
    """What DIPA can adapt, likewise. The first position serves as a class token."""

    blocks_in_order = (("blocks", 0), ("blocks", 1))

    def __init__(self):
        self.blocks = nnx.List([Block(BlockDesign(6, 2, 8, 1e-2, "gelu"), nnx.Rngs(seed)) for seed in range(2)])

    def outputs(self, x):
        return self.outputs_from(self.hidden_before(x, 0), 0)

    def hidden_before(self, x, number):
        return nnx.Sequential(*self.blocks[:number])(x.reshape(len(x), -1, 6))

    def outputs_from(self, tokens, number):
        stages = []
        for block in self.blocks[number:]:
            tokens = block(tokens)
            stages.append(Stage(tokens[:, None], tokens[:, 0]))
        return Outputs(stages[-1].maps, stages=tuple(stages))

    def for_device(self, image_size):
        return self


def on_small_network(name):
    """Returns a method at its defaults, as far as can be, for the maps of `random_episode`."""
    settings = {"layers": ()} if name == "copa_tsa" else {}
    method = METHODS[name](**settings).for_backbone(TwoBlocks() if name == "dipa" else TwoLayers())
    return as_if_trained(method, num_channels=6)


def as_if_trained(method, num_channels):
    """Returns the method with random numbers in any arrays that it would learn."""
    shapes = jax.eval_shape(lambda: arrays_of(method.initialised(jax.random.key(0), num_channels, 3)))
    rng = np.random.default_rng(0)
    return method.replace(**jax.tree.map(lambda x: 0.3 * rng.standard_normal(x.shape, np.float32), shapes))


def random_episode(seed=0, shots=(1, 3, 2), channels=6, num_views=1):
    """Returns a support with shuffled labels and a dead channel, and 4 queries, all with 2 x 3 maps."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.repeat(np.arange(len(shots)), shots))
    alive = np.arange(channels) != 1
    centres = rng.random((len(shots), 1, 1, channels))
    maps = alive * (centres[labels] + rng.random((len(labels), 2, 3, channels)))
    views = alive * (maps + 0.3 * rng.random((num_views, *maps.shape)))
    query = alive * (centres[rng.integers(len(shots), size=4)] + rng.random((4, 2, 3, channels)))
    return Support(maps, labels, num_classes=len(shots), views=views), query


def logits_of(method, support, query, key=None):
    """A method that reads unlabelled images is given the first 4 queries."""
    if method.needs.unlabelled:
        return method.predict(method.fit(support, key, unlabelled=Queries(jax.tree.map(lambda x: x[:4], query))), query)
    return method.predict(method.fit(support, key), query)


def untraced(method):
    """Returns the method as an instance of a new subclass, which `jit` must trace afresh."""
    fields = {field.name: getattr(method, field.name) for field in dataclasses.fields(method)}
    return type(type(method).__name__, (type(method),), {})(**fields)


def slow_except(cases, *quick):
    """Returns parameters for a test, all marked slow but those in `quick`."""
    assert all(case in cases for case in quick)
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in cases]


def write_classes(root, sizes, seed=0):
    """Writes PNGs that are a faint pattern for each class, under noise."""
    rng = np.random.default_rng(seed)
    for name, size in sizes.items():
        (root / name).mkdir(parents=True)
        pattern = rng.integers(0, 80, (4, 4, 3))
        for index in range(size):
            pixels = (pattern + rng.integers(0, 176, pattern.shape)).astype(np.uint8)
            Image.fromarray(pixels).save(root / name / f"{index}.png")
    return root


def encoded(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def without_notes(printed):
    """Returns the lines, but for the one that says what weights with no config were taken for."""
    return [line for line in printed.splitlines() if not line.startswith("No config.json says")]
