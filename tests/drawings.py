"""Bars that a small ViT with random weights can tell apart, for the classifier's tests."""

import jax
import numpy as np
from flax import nnx
from PIL import Image

from ifr_jax import Preprocessing
from ifr_jax.backbones.checkpoints import fill, to_tensors
from ifr_jax.backbones.models.resnet import ResNet18, ResNetArchitecture
from ifr_jax.backbones.models.vit import ViT, ViTArchitecture
from tests.reference.synthetic_weights import synthetic_tensor


def small_vit():
    return ViT(ViTArchitecture(16, 1, 2, 16, 8, 4, False, 1e-6, 0.1), Preprocessing(32), rngs=nnx.Rngs(0))


def synthetic_vit():
    """Returns a ViT of four narrow blocks."""
    return _filled(lambda: ViT(ViTArchitecture(16, 4, 2, 32, 8, 4), Preprocessing(32), rngs=nnx.Rngs(0)))


def narrow_resnet(image_size):
    """Returns URL's ResNet-18 at a sixteenth of its width."""
    return _filled(lambda: ResNet18(ResNetArchitecture("url", 4), Preprocessing(image_size), rngs=nnx.Rngs(0)))


def _filled(make):
    """Filling a backbone with synthetic weights compiles nothing, unlike a random start."""
    backbone = nnx.eval_shape(make)
    zeros = to_tensors(jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), backbone))
    fill(backbone, {name: synthetic_tensor(name, tensor.shape) for name, tensor in zeros.items()})
    return backbone


def bar(kind, seed=None):
    """Returns grey pixels [64, 96] with a black bar, which is "flat" or "upright". A seed moves it and adds specks."""
    rng, pixels = np.random.default_rng(seed), np.full((64, 96), 255, np.uint8)
    shift = 0 if seed is None else int(rng.integers(-2, 3))
    pixels[np.s_[28 + shift : 36 + shift, 8:88] if kind == "flat" else np.s_[4:60, 42 + shift : 54 + shift]] = 0
    for row, column in rng.integers(0, 60, (0 if seed is None else 3, 2)):
        pixels[row : row + 4, column : column + 4] = 0
    return pixels


def write_bars(root, shots=5, names=("flat", "upright")):
    for number, (name, kind) in enumerate(zip(names, ("flat", "upright"), strict=True)):
        (root / name).mkdir(parents=True)
        for index in range(shots):
            Image.fromarray(bar(kind, 100 * number + index)).save(root / name / f"{index}.png")
    return root
