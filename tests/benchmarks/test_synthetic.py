"""The benchmarks' random backbones and made-up photographs."""

import jax
import numpy as np
import pytest
from PIL import Image

from benchmarks.synthetic import synthetic_backbone, write_dataset
from ifr_jax import Preprocessing
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture

ARCHITECTURES = [
    ResNetArchitecture(width=8),
    ViTArchitecture(width=24, depth=2, num_heads=3, mlp_width=40, patch_size=8, grid_size=4, layer_scale=True),
]
PREPROCESSING = Preprocessing(32)


def photographs(folder):
    write_dataset(folder, num_classes=3, per_class=2)
    return sorted(folder.glob("*/*.jpg"))


def test_a_dataset_is_always_the_same_and_as_large_as_photographs(tmp_path):
    files, again = photographs(tmp_path / "first"), photographs(tmp_path / "second")
    contents = [file.read_bytes() for file in files]
    assert contents == [file.read_bytes() for file in again]
    assert len(set(contents)) == 6 and len({file.parent for file in files}) == 3
    assert all(40_000 < len(content) < 100_000 for content in contents)
    assert Image.open(files[0]).size == (500, 375)


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_weights_are_always_the_same_and_never_trivial(architecture):
    tensors, again = (to_tensors(synthetic_backbone(architecture, PREPROCESSING)) for _ in range(2))
    np.testing.assert_equal(tensors, again)
    assert all(tensor.dtype == np.float32 and tensor.std() > 0 for tensor in tensors.values())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=str)
def test_features_are_of_order_one_and_tell_the_classes_apart(architecture, tmp_path):
    images = PREPROCESSING.normalise(np.stack([PREPROCESSING.resize(Image.open(x)) for x in photographs(tmp_path)]))
    maps = np.asarray(jax.jit(synthetic_backbone(architecture, PREPROCESSING).__call__)(images))
    assert 0.1 < maps.std() < 10
    vectors = maps.mean(axis=(1, 2))
    distances = np.linalg.norm(vectors[::2, None] - vectors[1::2], axis=2)
    assert distances.argmin(axis=1).tolist() == [0, 1, 2]
