"""The paths for a CPU and for reduced precision, against the plain network."""

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from ifr_jax import load_backbone
from ifr_jax.backbones.models.resnet import STEMS, ResNet18, ResNetArchitecture
from ifr_jax.features.embedder import Embedder, features_of
from ifr_jax.methods import TSA, Representation
from ifr_jax.runtime.kernels import Strided, WindowConv, Winograd, halved_training_block
from tests.products import equations
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import REFERENCE

on_a_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="accelerators keep XLA's convolution")


@pytest.mark.parametrize(
    ("layer", "shape"),
    [pytest.param(Winograd, (1, 5), marks=pytest.mark.slow), (Winograd, (6, 7)), (Strided, (1, 6)), (Strided, (5, 2))],
)
def test_a_layer_has_the_convolutions_values_and_gradients(layer, shape):
    conv = nnx.Conv(3, 4, (3, 3), layer.strides, padding=1, use_bias=False, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(2, *shape, 3)).astype(np.float32)

    def outcome(form):
        gradient = jax.grad(lambda conv, x: jax.numpy.sin(form(conv)(x)).sum(), (0, 1))
        return jax.tree.leaves(jax.jit(lambda conv, x: (form(conv)(x), gradient(conv, x)))(conv, x))

    for found, expected in zip(outcome(layer), outcome(lambda conv: conv), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@on_a_cpu
@pytest.mark.parametrize(("stride", "shape"), [(1, (1, 1)), (1, (2, 2)), (1, (2, 5)), (2, (2, 2)), (2, (4, 3))])
def test_small_maps_have_the_convolutions_values_and_gradients(stride, shape):
    rng = np.random.default_rng(0)
    x, kernel = rng.standard_normal((2, *shape, 3), np.float32), rng.standard_normal((3, 3, 3, 4), np.float32)

    def outcome(layer):
        def loss(kernel, x):
            conv = layer(
                3, 4, (3, 3), stride, padding=1, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0)
            )
            return jax.numpy.sin(conv(x)).sum()

        return jax.tree.leaves(jax.jit(jax.value_and_grad(loss, (0, 1)))(kernel, x))

    for found, expected in zip(outcome(WindowConv), outcome(nnx.Conv), strict=True):
        np.testing.assert_allclose(found, expected, atol=2e-5 * np.abs(expected).max())


@on_a_cpu
@pytest.mark.parametrize(
    ("stem", "size", "count"), [("imagenet", 32, 12), ("imagenet", 64, 16), ("url", 32, 16), ("url", 48, 20)]
)
def test_no_convolution_gives_maps_smaller_than_its_kernel(stem, size, count):
    network = nnx.eval_shape(lambda: ResNet18(ResNetArchitecture(stem, 4), STEMS[stem].preprocessing, rngs=nnx.Rngs(0)))
    traced = equations(lambda network, images: network(images), network, np.zeros((1, size, size, 3), np.float32))
    found = [step for step in traced if step.primitive is jax.lax.conv_general_dilated_p]
    assert all(step.outvars[0].aval.shape[1] >= step.invars[1].aval.shape[0] for step in found)
    assert len(found) == count


@pytest.mark.slow
@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_winograds_gradient_has_the_convolutions_derivatives(derivative):
    conv = nnx.Conv(2, 3, (3, 3), padding=1, use_bias=False, rngs=nnx.Rngs(0))
    x = np.random.default_rng(0).normal(size=(1, 4, 2, 2)).astype(np.float32)

    def outcome(form):
        def slope(scale):
            layer = form(jax.tree.map(lambda kernel: scale * kernel, conv))
            return (x * jax.grad(lambda x: jax.numpy.sin(layer(x)).sum())(scale * x)).sum()

        return float(jax.jit(derivative(slope))(1.0))

    assert outcome(Winograd) == pytest.approx(outcome(lambda conv: conv), rel=1e-4)


@pytest.mark.slow
@on_a_cpu
def test_the_tuned_resnet_matches_the_original_and_applies_adapters(url_weights):
    images, plain = (10 * synthetic_tensor("images", (2, 84, 84, 3))).astype(np.float32), load_backbone(url_weights)
    quick, rng = plain.for_device(84), np.random.default_rng(0)
    assert isinstance(quick.layer1[0].conv1, Winograd) and isinstance(plain.layer1[0].conv1, nnx.Conv)
    method = TSA().for_backbone(plain)
    adapted = jax.jit(lambda network, adapters: method._embed(network, adapters, jax.numpy.asarray(images)))
    shapes = [(conv.in_features, conv.out_features) for conv in method._convolutions().values()]
    adapters = [jax.numpy.asarray(0.01 * rng.standard_normal(shape, np.float32)) for shape in shapes]
    cases = [([0 * a for a in adapters], np.load(REFERENCE / "backbones.npz")["url_resnet18"].mean(axis=(1, 2)))]
    for matrices, expected in (*cases, (adapters, adapted(plain, adapters))):
        np.testing.assert_allclose(adapted(quick, matrices), expected, rtol=0, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_maps_and_stages_take_one_pass(name, vit):
    def arithmetic(*forms):
        def embed(backbone, pixels):
            return features_of(backbone.for_device(80), pixels, forms)

        return jax.jit(embed).lower(backbone, np.zeros((1, 80, 80, 3), np.float32)).compile().cost_analysis()["flops"]

    backbone = vit if name == "vit" else nnx.eval_shape(narrow_resnet)
    assert arithmetic(Representation.MAPS, Representation.STAGES) < 1.2 * arithmetic(Representation.STAGES)


def narrow_resnet():
    return ResNet18(ResNetArchitecture("url", 4), STEMS["url"].preprocessing, rngs=nnx.Rngs(0))


@pytest.mark.slow
@on_a_cpu
@pytest.mark.parametrize(("stem", "least"), [("imagenet", 65), ("url", 35)])
def test_products_are_used_as_soon_as_the_last_maps_fill_a_window(stem, least):
    network = ResNet18(ResNetArchitecture(stem, 1), STEMS[stem].preprocessing, rngs=nnx.Rngs(0))
    for size, side in ((least - 1, 2), (least, 3)):
        assert jax.eval_shape(network, np.zeros((1, size, size, 3), np.float32)).shape[1] == side
        assert (network.for_device(size) is not network) == (side == 3)


def test_a_resnet_in_training_keeps_its_whole_batch():
    network = nnx.eval_shape(narrow_resnet)
    network.train()
    assert network.for_device(84) is network


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet", "vit"])
def test_bfloat16_gives_nearby_features_under_another_key(name, url_weights, vit):
    backbone = vit if name == "vit" else load_backbone(url_weights, image_size=32)
    embedders = [Embedder(backbone, precision) for precision in ("highest", "bfloat16")]
    pixels = np.random.default_rng(0).random((2, 32, 32, 3), np.float32)
    forms = [getattr(Representation, name) for name in ("POOLED", "MOMENTS", "MAPS", "STAGES", "IMAGES")]
    exact, rounded = (jax.tree.leaves(embedder(pixels, forms)) for embedder in embedders)
    errors = [np.linalg.norm(x - y) / np.linalg.norm(x) for x, y in zip(exact, rounded, strict=True)]
    assert 1e-4 < max(errors) < 0.1 and all(x.dtype == np.float32 for x in rounded)
    assert embedders[0].fingerprint != embedders[1].fingerprint


def test_results_record_their_precision_and_do_not_mix(run, tmp_path):
    assert run(precision="bfloat16", workdir=tmp_path / "results").summary["precision"] == "bfloat16"
    with pytest.raises(ValueError, match="holds results with different precision"):
        run(workdir=tmp_path / "results")
    with pytest.raises(ValueError, match="Unknown precision 'half'"):
        run(precision="half")


@pytest.mark.slow
@pytest.mark.parametrize("channels", [1, 5])
def test_a_training_block_has_the_plain_values_gradients_and_statistics(channels):
    conv = nnx.Conv(channels, 3, (3, 3), padding=1, use_bias=False, rngs=nnx.Rngs(0))
    norm = nnx.BatchNorm(3, momentum=0.9, rngs=nnx.Rngs(0))
    norm.scale[...] = np.float32([1.5, -0.5, 1])
    maps = np.random.default_rng(0).random((13, 7, 6, channels), np.float32)

    def plain(conv, norm, x):
        return nnx.max_pool(norm(conv(x)), (2, 2), (2, 2))

    def loss(block, conv, norm, x):
        norm = nnx.clone(norm)
        return nnx.tanh(block(conv, norm, x)).sum(), (norm.mean[...], norm.var[...])

    differentiate = jax.jit(jax.value_and_grad(loss, (1, 2, 3), has_aux=True), static_argnums=0)
    found, expected = (differentiate(block, conv, norm, maps) for block in (halved_training_block, plain))
    chex.assert_trees_all_close(found, expected, rtol=1e-4, atol=1e-3)
