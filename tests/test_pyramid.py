"""Pyramid against its equations, on every backbone, and on large supports."""

import jax
import numpy as np
import pytest
from flax import nnx

from ifr_jax import Preprocessing, Support
from ifr_jax.backbones import Outputs, Stage
from ifr_jax.backbones.models.resnet import ResNet18, ResNetArchitecture
from ifr_jax.backbones.models.swin import Swin, SwinArchitecture
from ifr_jax.backbones.models.vit import ViT, ViTArchitecture
from ifr_jax.methods import NCC, Pyramid, pyramid, pyramid_groups
from ifr_jax.methods.pyramid_groups import RECIPES, STAGES, Stages
from tests.samples import OneLayer, logits_of


def episode(shots, informative=(0, 1, 2), seed=0):
    """Returns a support of three groups, of which only some tell the classes apart, and 20 queries a class."""
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.repeat(np.arange(len(shots)), n) for n in (shots, 20)])
    centres = [rng.normal(size=(len(shots), 24)) * (g in informative) for g in range(3)]
    groups = [3 + centre[labels] + rng.normal(size=(len(labels), 24)) for centre in centres]
    size = sum(shots)
    support, query = (Stages(tuple(x[part] for x in groups), "output") for part in (slice(size), slice(size, None)))
    return Support(support, labels[:size], len(shots)), query, labels[size:]


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


@pytest.mark.parametrize("max_gram_size", [2048, 0])
def test_it_is_the_discriminant_of_its_docstring(float64, monkeypatch, max_gram_size):
    monkeypatch.setattr(pyramid, "_MAX_GRAM_SIZE", max_gram_size)
    support, query, _ = episode((1, 7, 3))
    method, labels = Pyramid(num_steps=3 + bool(max_gram_size)), support.labels  # Each case has its own trace.
    state = method.fit(support)

    def class_means(x):
        return np.stack([x[: len(labels)][labels == k].mean(axis=0) for k in range(3)])

    def standardised(x):
        variance = class_means(x**2).mean(axis=0)
        return x / np.sqrt(1 + 1.4 * 11 / (11 + 36) * variance / variance.mean())

    both = pyramid.compress(
        [jax.numpy.concatenate(pair) for pair in zip(support.features.groups, query.groups, strict=True)]
    )
    weighted = zip(method.group_weights(state), both, strict=True)
    z = np.hstack([np.sqrt(w) * unit(standardised(x - class_means(x).mean(axis=0))) for w, x in weighted])
    means = class_means(z)
    deviations = z[: len(labels)] - means[labels]
    within = np.sum(deviations**2) / (11 - 3)
    inverse = np.linalg.inv(np.eye(72) + deviations.T @ deviations / (method.ridge * max(within, 0.64) ** 3))
    expected = 10 * z[len(labels) :] @ inverse @ means.T / np.sqrt(np.diag(means @ inverse @ means.T))
    expected *= np.sqrt(1 + within / (1 - within) / np.array([1, 7, 3]))
    np.testing.assert_allclose(method.predict(state, query), expected, atol=1e-9)


def test_weights_follow_the_evidence_and_stay_at_the_prior_with_one_shot():
    method, prior = Pyramid(), jax.nn.softmax(np.array(RECIPES["output"].prior.varied))
    assert method.group_weights(method.fit(episode((9, 9, 9), informative=(2,))[0]))[2] > 0.7 > 2 * prior[2]
    np.testing.assert_allclose(method.group_weights(method.fit(episode((1, 1, 1))[0])), prior, atol=1e-6)


@pytest.mark.slow
def test_a_large_class_does_not_lose_its_queries_to_a_small_one():
    support, query, labels = episode((80, 3))
    assert np.mean(logits_of(Pyramid(), support, query).argmax(axis=1) == labels) > 0.95


@pytest.mark.slow
def test_a_support_of_5000_images_is_fitted():
    support, query, labels = episode((1000,) * 5)
    assert np.mean(logits_of(Pyramid(), support, query).argmax(axis=1) == labels) > 0.95


@pytest.mark.slow
def test_the_cost_is_linear_in_a_large_support():
    def cost(size):
        features = Stages((jax.ShapeDtypeStruct((size, 64), "float32"),) * 3, "output")
        compiled = jax.jit(Pyramid().fit).lower(Support(features, np.arange(size) % 5, 5)).compile()
        return np.array([compiled.cost_analysis()["flops"], compiled.memory_analysis().temp_size_in_bytes])

    assert (cost(10_000) < 2.1 * cost(5_000)).all()


@pytest.mark.parametrize("size", [1, 2, 6, 11])
def test_windows_average_and_are_symmetric(size):
    maps = jax.numpy.asarray(np.random.default_rng(0).random((1, size, size, 1), np.float32))
    np.testing.assert_allclose(pyramid_groups.grid(jax.numpy.ones_like(maps), 4), np.ones((1, 16)), atol=1e-6)
    np.testing.assert_allclose(pyramid_groups.centre(maps), pyramid_groups.centre(maps[:, ::-1, ::-1]), atol=1e-6)
    np.testing.assert_allclose(
        pyramid_groups.grid(maps, 3), pyramid_groups.grid(maps[:, ::-1, ::-1], 3)[:, ::-1], atol=1e-6
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "architecture"),
    [
        (ResNet18, ResNetArchitecture("url")),
        (ViT, ViTArchitecture(32, 2, 2, 64, 8, 4, False, 1e-6, 0.1)),
        (Swin, SwinArchitecture()),
    ],
)
def test_every_backbone_gives_the_groups_of_its_prior(module, architecture):
    backbone = nnx.eval_shape(lambda: module(architecture, Preprocessing(32), rngs=nnx.Rngs(0)))
    found = jax.eval_shape(module.stages, backbone, np.zeros((2, 32, 32, 3), np.float32))
    assert [(group.ndim, len(group)) for group in found.groups] == [(2, 2)] * len(RECIPES[found.family].groups)


def test_the_evaluator_embeds_each_image_once_for_maps_and_stages(run, embedded, bars, vit):
    evaluation = run("ncc,fewture,pyramid", bars, backbone=vit, protocol="2way2shot")
    assert set(embedded.values()) == {1}
    assert evaluation.summary["average"]["accuracy"]["pyramid"]["mean"] == 1


def test_an_own_backbone_may_use_the_name_stages(run):
    backbone = OneLayer()
    backbone.stages = nnx.List([])
    assert run("pyramid", backbone=backbone).episodes == run("pyramid").episodes


def test_queries_in_another_form_are_refused():
    support = Support(Stages((np.eye(2),) * 10, "tokens"), [0, 1], 2)
    with pytest.raises(ValueError, match="in the support's form"):
        logits_of(Pyramid(), support, np.ones((1, 3, 3, 2)))


def test_stages_are_refused_by_a_method_that_needs_maps():
    with pytest.raises(ValueError, match="cannot use stages features"):
        NCC().fit(episode((2, 2))[0])


@pytest.mark.parametrize(
    ("summaries", "has_midway", "family"),
    [
        ((0, 1, 2, 3), False, "tokens"),
        ((0, 1, 2, 3), True, "tokens"),
        ((3,), False, "tokens"),
        ((3,), True, "four stages"),
        ((0, 1, 2), False, "four stages"),
        ((), False, "four stages"),
    ],
)
def test_the_stages_parts_choose_the_recipe(summaries, has_midway, family):
    rng = np.random.default_rng(0)
    maps, vectors = jax.device_put((rng.random((4, 2, 3, 3, 6), np.float32), rng.random((4, 2, 5), np.float32)))
    stages = [Stage(maps[n], vectors[n] if n in summaries else None, maps[n] if has_midway else None) for n in range(4)]
    found = STAGES.of(Outputs(maps[3], stages=tuple(stages)))
    assert found.family == family
    if family == "tokens":
        np.testing.assert_array_equal(found.groups[0], vectors[3])
        np.testing.assert_array_equal(found.groups[2], vectors[2] if 2 in summaries else maps[2].mean(axis=(1, 2)))
