"""Every product runs at the precision that is promised, as the traced programs show. No accelerator runs them."""

import contextlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax._src.cudnn import fused_attention_stablehlo as cudnn

from ifr_jax import Preprocessing, Support, episode_loss
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.joint import JointArchitecture
from ifr_jax.backbones.models.convnext import ConvNeXtArchitecture
from ifr_jax.backbones.registry import NETWORKS, create, trainable_architectures
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, TSA, URL, Representation
from ifr_jax.methods.registry import METHODS
from ifr_jax.runtime import kernels
from ifr_jax.runtime.precision import (
    PRECISIONS,
    _warn_of_lacking,
    current_setting,
    products_in,
    usable_precision,
    with_mixed_convolutions,
)
from tests.drawings import narrow_resnet, small_vit
from tests.products import (
    FULL,
    ROUNDED,
    as_on_an_accelerator,
    equations,
    fresh_traces,
    imitating_rounding,
    precisions,
    products,
)
from tests.samples import OneLayer, logits_of, on_small_network, random_episode, slow_except, untraced

TOLERANCE = 0.05  # Of the largest value. Rounding to bfloat16 changes one number by up to 0.4%.
REDUCED = [name for name in PRECISIONS if name != "highest"]
IMAGES = np.random.default_rng(0).random((4, 32, 32, 3), np.float32)
SUPPORT, QUERY = jax.tree.map(lambda x: x.astype(np.float32) if x.dtype == float else x, random_episode())
CASES = [*METHODS, "shortcut"]
ARCHITECTURES = trainable_architectures() | {"convnext": ConvNeXtArchitecture((4, 8), (1, 1))}
PLAIN = OneLayer()


@pytest.fixture(params=slow_except(["cpu", "accelerator"], "cpu"))
def any_policy(request, monkeypatch):
    """A trace does not know which policy it was made under, so none is kept."""
    if request.param == "accelerator":
        monkeypatch.setenv("IFR_JAX_POLICY", "accelerator")
    with fresh_traces() if request.param == "accelerator" else contextlib.nullcontext():
        yield


@pytest.fixture
def accelerator():
    with as_on_an_accelerator():
        yield


def method_named(name):
    method = IFR().specialize(SUPPORT) if name == "shortcut" else on_small_network(name)
    return method.stopped_after(3) or method


def total(tree):
    return sum(leaf.sum() for leaf in jax.tree.leaves(tree))


def episode_total(method, maps, query):
    return total(logits_of(method, SUPPORT.replace(features=maps), query))


def shapes_of(section):
    """Returns a backbone whose weights are only shapes."""
    return nnx.eval_shape(lambda: create(ARCHITECTURES[section], Preprocessing(32)))


def assert_near(found, expected):
    assert found.dtype == np.float32
    assert not np.array_equal(found, expected)
    np.testing.assert_allclose(found, expected, atol=TOLERANCE * np.abs(expected).max())


def test_the_suite_sets_no_precision_and_would_find_a_product_without_one():
    assert jax.default_matmul_precision.value is None
    nested = jax.jit(lambda x: jax.lax.map(jax.checkpoint(lambda row: row @ row), x))
    assert precisions(nested, np.eye(2)) == {None}


@pytest.mark.parametrize("name", slow_except(CASES, "ncc", "url"))
def test_a_method_and_its_gradients_run_at_full_precision(name, any_policy):
    arguments = method_named(name), SUPPORT.features, QUERY
    assert precisions(episode_total, *arguments) == {FULL}
    assert precisions(jax.grad(episode_total, argnums=(0, 1, 2)), *arguments) == {FULL}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_gradient_around_a_compiled_method_runs_at_full_precision(name):
    """Custom derivatives are then traced after `fit` and `predict` have returned."""
    gradient = jax.grad(jax.jit(episode_total), argnums=(0, 1, 2))
    assert precisions(gradient, untraced(method_named(name)), SUPPORT.features, QUERY) == {FULL}


@pytest.mark.slow
@pytest.mark.parametrize("call", ["__call__", "outputs", "block_outputs", "tokens"])
@pytest.mark.parametrize("section", ARCHITECTURES)
def test_a_backbones_direct_calls_run_at_full_precision(section, call, any_policy):
    backbone = shapes_of(section)
    if not hasattr(backbone, call):
        pytest.skip("Not every network has this call.")

    def run(backbone, images):
        return total(getattr(backbone, call)(images))

    traced = jax.value_and_grad(run, argnums=(0, 1)) if call == "outputs" else run
    assert precisions(traced, backbone, IMAGES) == {FULL}


def test_every_network_is_among_those():
    """A joint backbone only calls its members."""
    shipped = [network for network in NETWORKS.values() if network.module.__module__.startswith("ifr_jax.")]
    assert {network.architecture for network in shipped} == {JointArchitecture, *map(type, ARCHITECTURES.values())}


@pytest.mark.slow
def test_a_resnets_quick_form_runs_backwards_at_full_precision():
    quick = narrow_resnet(84).for_device(84)
    assert precisions(jax.grad(lambda images: quick(images).sum()), np.zeros((1, 84, 84, 3), np.float32)) == {FULL}


def attention_weights():
    method = IFR(attention="dense", num_steps=1)
    return method.attention_weights(method.fit(SUPPORT), QUERY)


def loss_of_pixels():
    support = Support(IMAGES[:2], labels=[0, 1], num_classes=2)
    return episode_loss(URL(num_steps=1), PLAIN, support, IMAGES[2:], np.array([0, 1]))


CALLS = {
    "fit and predict": lambda vit: logits_of(URL(num_steps=1), SUPPORT, QUERY),
    "backbone": lambda vit: vit(IMAGES),
    "plain module": lambda vit: wrap(PLAIN)(IMAGES),
    "attention_weights": lambda vit: attention_weights(),
    "episode_loss": lambda vit: loss_of_pixels(),
    "readout of outputs": lambda vit: Representation.STAGES.of(vit.outputs(IMAGES)),
    "readout of maps": lambda vit: Representation.STAGES.of(IMAGES),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_direct_call_is_at_full_precision_unless_the_caller_has_set_one(name, vit):
    assert precisions(lambda: CALLS[name](vit)) == {FULL}
    with jax.default_matmul_precision("bfloat16"):
        assert precisions(lambda: CALLS[name](vit)) == {jax.lax.Precision.DEFAULT}
    assert jax.default_matmul_precision.value is None


@pytest.mark.slow
def test_a_classifiers_model_runs_at_full_precision(classifier):
    assert precisions(classifier.model_, IMAGES) == {FULL}


@pytest.mark.parametrize("precision", REDUCED)
@pytest.mark.parametrize("name", slow_except(CASES, "ncc", "url"))
def test_a_reduced_precision_reaches_a_head(name, precision, accelerator):
    has_variances_or_solves = name in ("pyramid", "pyramid_pool", "probe", "mahalanobis", "r2d2", "frn")
    exempt = {FULL} if has_variances_or_solves else set()
    with products_in(precision):
        assert precisions(episode_total, method_named(name), SUPPORT.features, QUERY) == {ROUNDED[precision]} | exempt


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_head_with_rounded_products_stays_near(name):
    method = method_named(name)
    expected = logits_of(method, SUPPORT, QUERY)
    with imitating_rounding():
        for precision in REDUCED:
            with products_in(precision):
                assert_near(logits_of(method, SUPPORT, QUERY), expected)


@pytest.mark.slow
def test_mixed_precision_reaches_the_convolutions_that_tsa_tunes(accelerator):
    method = untraced(TSA(num_steps=1).for_backbone(narrow_resnet(84)))
    support = Support(np.zeros((2, 84, 84, 3), np.float32), labels=[0, 1], num_classes=2)
    with products_in("mixed"):
        found = products(lambda: method.fit(support))
    assert set(found) == {("dot_general", ROUNDED["mixed"]), ("conv_general_dilated", ROUNDED["mixed"])}


BACKBONES = {"plain": lambda: wrap(PLAIN), "vit": small_vit, "resnet": lambda: narrow_resnet(32)}


@pytest.mark.parametrize("precision", REDUCED)
@pytest.mark.parametrize("section", slow_except(ARCHITECTURES, "resnet"))
def test_a_reduced_precision_reaches_a_backbone(section, precision, any_policy, accelerator):
    backbone = shapes_of(section)
    network = with_mixed_convolutions(backbone) if precision == "mixed" else backbone
    with products_in(precision):
        assert precisions(lambda network: network(IMAGES), network) == {ROUNDED[precision]}


@pytest.mark.slow
@pytest.mark.parametrize("name", BACKBONES)
def test_a_backbone_with_rounded_products_stays_near(name):
    backbone = BACKBONES[name]()
    (expected,) = Embedder(backbone)(IMAGES, [Representation.MAPS])
    with imitating_rounding():
        (found,) = Embedder(backbone, "mixed")(IMAGES, [Representation.MAPS])
    assert_near(found, expected)


@pytest.fixture
def gpu(monkeypatch, accelerator):
    """Makes tracing see an A100 with cuDNN, and leaves JAX's own checks of shapes and types in place."""
    device = types.SimpleNamespace(client=types.SimpleNamespace(platform_version="cuda 12"), compute_capability="8.0")
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91_100)
    monkeypatch.setenv("IFR_JAX_POLICY", "accelerator")
    return device


def attend(x, bias=None):
    return kernels.multi_head_attention(x, x, x, bias)


def fused_calls(function, *arguments):
    return [each for each in equations(function, *arguments) if "dot_product_attention" in each.primitive.name]


def heads(length=197, width=64, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((2, length, 6, width), dtype)


@pytest.mark.parametrize(("precision", "dtype"), [("mixed", jnp.float32), ("bfloat16", jnp.bfloat16)])
@pytest.mark.parametrize("length", [197, 50])
def test_fused_attention_takes_bfloat16_and_returns_the_callers_type(gpu, length, precision, dtype):
    x = heads(length, dtype=dtype)
    with products_in(precision):
        (call,) = fused_calls(attend, x)
        result = jax.eval_shape(lambda x: attend(x), x)
    assert [(each.aval.shape, each.aval.dtype) for each in call.invars[:3]] == [(x.shape, jnp.bfloat16)] * 3
    assert (result.shape, result.dtype) == (x.shape, dtype)


def test_fused_attention_lowers_for_cuda_under_vmap(gpu):
    with products_in("mixed"):
        traced = jax.jit(jax.vmap(jax.vmap(attend))).trace(jax.ShapeDtypeStruct((3, 4, *heads().shape), jnp.float32))
        assert "__cudnn$fmha" in str(traced.lower(lowering_platforms=("cuda",)).compiler_ir())


@pytest.mark.parametrize("length", [197, 50])
def test_fused_attention_has_derivatives_at_the_same_precision(gpu, length):
    @jax.jit
    def mixed_total(x):
        with products_in("mixed"):
            return attend(x).sum()

    gradient = jax.grad(mixed_total)
    assert jax.eval_shape(gradient, heads(length)).dtype == jnp.float32
    assert precisions(gradient, heads(length)) == {ROUNDED["mixed"]}
    assert precisions(jax.grad(lambda x: gradient(x).sum()), heads(length)) == {ROUNDED["mixed"]}


@pytest.mark.parametrize(
    ("precision", "capability", "arguments"),
    [
        ("highest", "8.0", [heads()]),
        ("tf32", "8.0", [heads()]),
        ("mixed", "7.5", [heads()]),
        ("mixed", "8.0", [heads(width=12)]),
        ("mixed", "8.0", [heads(width=136)]),
        ("mixed", "8.0", [heads(49), jax.ShapeDtypeStruct((2, 6, 49, 49), jnp.float32)]),
    ],
)
def test_attention_is_not_fused_where_cudnn_does_not_serve(gpu, precision, capability, arguments):
    gpu.compute_capability = capability
    with products_in(precision):
        assert fused_calls(attend, *arguments) == []


@pytest.mark.parametrize("precision", ["tf32", "mixed", "bfloat16"])
def test_a_card_before_ampere_computes_in_float32(gpu, precision, caplog):
    assert usable_precision(precision) == precision and not caplog.text
    gpu.compute_capability = "7.5"
    _warn_of_lacking.cache_clear()
    with products_in(precision):
        assert current_setting() == usable_precision(precision) == "highest"
    assert caplog.text.count(f"lacks the precision {precision}") == 1
