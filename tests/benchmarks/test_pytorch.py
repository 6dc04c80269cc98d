"""Each backbone and each method equals its PyTorch counterpart, which keeps to the device that it is given."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from benchmarks.synthetic import synthetic_backbone
from ifr_jax import Preprocessing, Support
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.methods.registry import METHODS

torch = pytest.importorskip("torch", reason="PyTorch is an optional extra")
rivals = pytest.importorskip("benchmarks.pytorch")

pytestmark = pytest.mark.slow

small_vit = functools.partial(ViTArchitecture, width=24, depth=2, num_heads=3, mlp_width=40, patch_size=8, grid_size=4)
NETWORKS = {
    "resnet": (ResNetArchitecture("url", width=4), 64),
    "imagenet stem": (ResNetArchitecture("imagenet", width=4), 64),
    "vit": (small_vit(), 32),
    "resized vit": (small_vit(), 48),
    "resized dinov2": (small_vit(layer_scale=True, grid_offset=0.0, eps=1e-2), 24),
    "swin": (SwinArchitecture(), 64),  # Its maps are padded, to three windows a side and then to fewer.
}
WAYS, QUERIES = 3, 4


@functools.cache
def backbone_named(name):
    architecture, size = NETWORKS[name]
    return synthetic_backbone(architecture, Preprocessing(size))


def images_for(backbone, count, seed=0):
    size, generator = backbone.preprocessing.image_size, np.random.default_rng(seed)
    return sum(generator.standard_normal((count, side, side, 3), np.float32) for side in (size, 1))


@jax.jit
def outputs_of(backbone, images):
    return backbone.outputs(images)


def episode(method, backbone, shots):
    """Returns the support and the queries, in NumPy and in the method's form."""
    size = WAYS * shots
    outputs = outputs_of(backbone, images_for(backbone, 2 * 2 * WAYS + QUERIES))
    features = jax.device_get(jax.jit(method.needs.representation.read)(outputs))
    support, query = (jax.tree.map(lambda x, rows=rows: x[rows], features) for rows in np.s_[:size, -QUERIES:])
    views = features[None, size : 2 * size] if method.needs.num_views else None
    return Support(support, np.repeat(np.arange(WAYS), shots), WAYS, views=views), query


@pytest.fixture(autouse=True)
def stray_tensors_hold_nothing():
    """A tensor that is made without a device lands on "meta", where it has no values and cannot meet the CPU's."""
    with torch.device("meta"):
        yield


@pytest.mark.parametrize("name", NETWORKS)
def test_a_network_equals_ours(name):
    backbone = backbone_named(name)
    images = images_for(backbone, 2)
    ours = np.asarray(outputs_of(backbone, images).maps).transpose(0, 3, 1, 2)
    network, inputs = rivals.torch_network(backbone, "cpu"), torch.from_numpy(images).permute(0, 3, 1, 2)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = network(inputs).float().numpy()
    assert 0 < np.linalg.norm(rounded - ours) / np.linalg.norm(ours) < 0.05
    np.testing.assert_allclose(network(inputs), ours, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["resnet", "resized vit", "swin"])
def test_a_network_leaves_nothing_on_the_host(name):
    backbone = backbone_named(name)
    size = backbone.preprocessing.image_size
    with torch.device("cpu"):
        assert rivals.torch_network(backbone, "meta")(torch.empty(2, 3, size, size, device="meta")).is_meta


@pytest.mark.parametrize(
    ("name", "network", "shots", "num_steps"),
    [
        ("ncc", "vit", 2, 3),
        ("url", "vit", 2, None),
        ("url", "vit", 2, 3),
        ("ifr", "resnet", 2, None),
        ("ifr_release", "resnet", 2, 5),
        ("copa", "vit", 2, None),
        ("tsa", "resnet", 2, 3),
        ("fewture", "vit", 2, None),
        ("fewture", "vit", 1, None),
        ("pyramid", "resnet", 2, None),
        ("pyramid", "vit", 1, None),
    ],
)
def test_an_episode_equals_ours(name, network, shots, num_steps):
    backbone = backbone_named(network)
    method = METHODS[name]().for_backbone(backbone)
    if num_steps is not None:
        method = method.stopped_after(num_steps) or method
    support, query = episode(method, backbone, shots)
    run = rivals.torch_episode(name, backbone, support, query, "cpu", num_steps=num_steps)
    theirs = run()
    np.testing.assert_allclose(theirs, method.predict(method.fit(support), query), rtol=0, atol=1e-3)
    np.testing.assert_array_equal(run(), theirs)


def test_fewture_takes_the_backbones_temperature():
    backbone = synthetic_backbone(small_vit(), Preprocessing(32))
    backbone.facts = dataclasses.replace(backbone.facts, temperature=0.5)
    method = METHODS["fewture"]().for_backbone(backbone)
    support, query = episode(method, backbone_named("vit"), shots=2)
    theirs = rivals.torch_episode("fewture", backbone, support, query, "cpu")()
    np.testing.assert_allclose(theirs, method.predict(method.fit(support), query), rtol=0, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "labels", "mask", "message"),
    [
        ("nearest", [0, 0, 1, 1], None, "no PyTorch counterpart"),
        ("ncc", [0, 1, 0, 1], None, "sorted by class"),
        ("ncc", [0, 0, 0, 1], None, "as many images"),
        ("ncc", [0, 0, 1, 1], [True, True, True, False], "no padding"),
        ("ifr", [0, 0, 1, 1], None, "needs augmented views"),
    ],
)
def test_an_episode_with_no_counterpart_is_refused(name, labels, mask, message):
    maps = np.ones((4, 2, 2, 8), np.float32)
    with pytest.raises(ValueError, match=message):
        rivals.torch_episode(name, backbone_named("vit"), Support(maps, labels, 2, mask=mask), maps, "cpu")
