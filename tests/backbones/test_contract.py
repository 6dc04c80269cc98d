"""What every backbone promises. A registered network needs only a small case here."""

import functools

import chex
import jax
import numpy as np
import pytest
from flax import nnx

from ifr_jax import Preprocessing, Support, load_backbone
from ifr_jax.backbones import Backbone
from ifr_jax.backbones.checkpoints import fill
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.joint import JointArchitecture, Member
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.models.few_shot import Conv4Architecture, ResNet12Architecture
from ifr_jax.backbones.models.resnet import ResNetArchitecture
from ifr_jax.backbones.models.swin import SwinArchitecture
from ifr_jax.backbones.models.vit import ViTArchitecture
from ifr_jax.backbones.preprocessing import JointPreprocessing, input_shapes
from ifr_jax.backbones.registry import NETWORKS, create
from ifr_jax.backbones.saving import describe_backbone, storable_tensors, weights_hash, write_converted
from ifr_jax.methods import Representation
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime import devices
from ifr_jax.runtime.compilation import draw_weights
from ifr_jax.runtime.devices import aligned_zeros
from tests.backbones.comparing import outputs_of, tokens_of
from tests.samples import OneLayer, as_if_trained, logits_of

ARCHITECTURES = {
    "ResNet18": ResNetArchitecture("imagenet", 2),
    "ResNet18 with bottlenecks": ResNetArchitecture("imagenet", 4, "bottleneck", (1, 1, 2, 1)),
    "ResNet12": ResNet12Architecture((4, 4, 6, 6)),
    "Conv4": Conv4Architecture((4, 4, 6, 6)),
    "ConvNeXt": ConvNeXtArchitecture((6, 8), (1, 2), response_norm=True),
    "ViT": ViTArchitecture(8, 2, 2, 8, 8, 2, layer_scale=True),
    "ViT that merges": ViTArchitecture(8, 3, 2, 8, 8, 2, num_registers=1, merging_block=1, kept_share=0.3),
    "ViT as DINOv3": ViTArchitecture(
        8, 2, 2, 8, 8, positions="rotary", num_registers=2, activation="silu", gated=True, layer_scale=True
    ),
    "ViT as CLIP": ViTArchitecture(8, 2, 2, 8, 8, 4, activation="quick_gelu", pre_norm=True, projection_width=6),
    "ViT as SigLIP": ViTArchitecture(
        8, 2, 2, 8, 8, 3, activation="gelu_tanh", class_token=False, positions="antialiased"
    ),
    "Swin": SwinArchitecture(),
}
SLOW = ("Swin", "ResNet18 with bottlenecks", "ResNet12", "ViT as CLIP")

ARCHITECTURES["Joint"] = JointArchitecture(tuple(Member(name, ARCHITECTURES[name]) for name in ("ResNet18", "ViT")))
PREPROCESSINGS = {"Joint": JointPreprocessing((Preprocessing(32), Preprocessing(24)))}


@functools.cache
def small(name):
    """Every weight is random, so that no layer is an identity."""
    rng = np.random.default_rng(0)

    def draw(leaf):
        is_vector = leaf.ndim == 1
        deviation = 0.1 if is_vector else np.prod(leaf.shape[:-1]) ** -0.5
        return is_vector * np.float32(0.5) + np.float32(deviation) * rng.standard_normal(leaf.shape, np.float32)

    preprocessing = PREPROCESSINGS.get(name, Preprocessing(32))
    return jax.tree.map(draw, nnx.eval_shape(lambda: create(ARCHITECTURES[name], preprocessing)))


def some_images(backbone, count=3, size=None):
    def draw(usual):
        shape = usual.shape if size is None else (count, size, size, 3)
        return np.random.default_rng(0).normal(size=shape).astype(np.float32)

    return jax.tree.map(draw, input_shapes(backbone.preprocessing, count))


def assert_close(found, expected, tolerance=1e-4):
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(x, y, atol=tolerance * np.abs(y).max(), equal_nan=False)


def check_outputs(backbone, tmp_path):
    images = some_images(backbone)
    outputs = outputs_of(backbone, images)
    assert outputs.maps.ndim == 4 and outputs.pooled.shape == (3, backbone.pooled_width())
    for leaf, shape in zip(jax.tree.leaves(outputs), jax.tree.leaves(backbone.output_shapes()), strict=True):
        assert (leaf.shape, leaf.dtype) == ((3, *shape.shape[1:]), np.float32)
        assert np.isfinite(leaf).all() and np.ptp(np.asarray(leaf), axis=0).max() > 0
    chex.assert_trees_all_equal(outputs.images, images)
    with pytest.raises(ValueError, match=r"normalised images \[N, size, size, 3\]"):
        backbone(jax.tree.map(lambda x: x[0], images))


def check_images_are_independent(backbone, tmp_path):
    images = some_images(backbone)
    spoiled = jax.tree.map(lambda x: np.stack([np.nan * x[0], x[2], x[0]]), images)
    first = jax.tree.map(lambda x: x[0], jax.device_get(outputs_of(backbone, images)))
    assert_close(jax.tree.map(lambda x: x[2], jax.device_get(outputs_of(backbone, spoiled))), first)


def check_mean_pooling(backbone, tmp_path):
    assert "embedding" not in backbone.with_pooling("mean").output_shapes().pooling
    assert backbone.facts.pooling == "embedding"


def check_storing(backbone, tmp_path):
    storable_tensors(backbone)
    write_converted(backbone, tmp_path / "converted")
    loaded = load_backbone(tmp_path / "converted")
    assert (weights_hash(loaded), describe_backbone(loaded)) == (weights_hash(backbone), describe_backbone(backbone))


def check_every_method_reads_it(backbone, tmp_path):
    """A method sees only its readout. So all run on the plain module, and one for each readout on the others."""
    outputs = jax.eval_shape(Backbone.outputs, backbone, some_images(backbone))
    views = jax.ShapeDtypeStruct((1, *outputs.maps.shape), np.float32)
    methods = [cls() for cls in METHODS.values() if cls().needs.representation != Representation.IMAGES]
    by_readout = {method.needs.representation: method for method in reversed(methods)}
    for method in methods if isinstance(backbone.network, OneLayer) else by_readout.values():
        support = Support(outputs, [0, 1, 1], 2, views)
        method = as_if_trained(method.for_backbone(backbone), backbone.pooled_width())
        assert jax.eval_shape(logits_of, method, support, outputs).shape == (3, 2)


CHECKS = [check_outputs, check_images_are_independent, check_mean_pooling, check_storing, check_every_method_reads_it]


def check_contract(backbone, tmp_path):
    for check in CHECKS:
        check(backbone, tmp_path)


@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in ARCHITECTURES])
def network(request):
    return small(request.param)


def test_a_seed_draws_the_weights_that_flaxs_own_keys_would():
    architecture, preprocessing = ARCHITECTURES["Conv4"], Preprocessing(32)
    usual = draw_weights(lambda: NETWORKS["Conv4"].module(architecture, preprocessing, rngs=nnx.Rngs(3)))
    assert weights_hash(draw_weights(lambda: create(architecture, preprocessing, 3))) == weights_hash(usual)


def test_weights_share_no_memory_with_the_tensors_that_filled_them():
    layer, bias = nnx.Linear(1, 4096, rngs=nnx.Rngs(0)), aligned_zeros(1, 4096)[0]
    fill(layer, {"weight": np.zeros((4096, 1), np.float32), "bias": bias})
    bias += 1
    assert not layer.bias[...].any()


def test_the_suite_covers_every_network():
    assert {name: network.architecture for name, network in NETWORKS.items()} == {
        name.split()[0]: type(architecture) for name, architecture in ARCHITECTURES.items()
    }


@pytest.mark.parametrize("check", CHECKS)
def test_a_network_keeps_the_contract(network, check, tmp_path):
    check(network, tmp_path)


@pytest.mark.parametrize("check", [check for check in CHECKS if check is not check_storing])
def test_a_plain_module_keeps_it_once_wrapped(check, tmp_path):
    check(wrap(OneLayer()), tmp_path)


@pytest.mark.slow
def test_an_accelerators_kernels_give_a_cpus_outputs(network, monkeypatch, request):
    def under(chosen):
        monkeypatch.setattr(devices, "CPU", chosen)
        jax.clear_caches()
        function = jax.jit(lambda backbone, images: backbone.for_device(96).outputs(images))
        return function(network, images), str(function.trace(network, images).jaxpr)

    images, usual = some_images(network, 2, 96), devices.CPU
    (plain, program), (quick, cpu_program) = under(devices.ACCELERATOR), under(usual)
    assert_close(plain, quick, 1e-3 if "merges" in request.node.name else 1e-4)  # Merging magnifies rounding.
    assert "scan" not in program and program != cpu_program


@pytest.mark.slow
def test_gradients_reach_the_images_and_every_parameter(network):
    def total(backbone, images):
        outputs = backbone.outputs(images)
        return (outputs.pooled**3).sum() + (outputs.maps**3).sum()

    by_weights, by_images = jax.jit(jax.grad(total, (0, 1)))(network, some_images(network))
    sizes = [np.abs(leaf).max() for leaf in jax.tree.leaves((nnx.state(by_weights, nnx.Param), by_images))]
    assert np.isfinite(sizes).all() and min(sizes) > 0


@pytest.mark.parametrize("name", ["ResNet18", "ViT"])
def test_what_is_unread_costs_nothing(name):
    def arithmetic(read):
        lowered = jax.jit(lambda backbone, images: read(backbone.outputs(images))).lower(small(name), images)
        return lowered.cost_analysis()["flops"]

    images = some_images(small(name))
    assert arithmetic(lambda outputs: outputs.stages[0].maps) < 0.9 * arithmetic(lambda outputs: outputs.maps)


def test_a_vits_embedding_is_its_class_token():
    vit = small("ViT")
    tokens = tokens_of(vit, some_images(vit))
    assert_close(outputs_of(vit, some_images(vit)).pooled, tokens[:, 0])
    assert_close(outputs_of(vit.with_pooling("mean"), some_images(vit)).pooled, tokens[:, 1:].mean(axis=1))
