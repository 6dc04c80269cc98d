"""FewTURE's reduction against its dense equations, in the cases that the original cannot run."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ifr_jax import Support
from ifr_jax.methods import NCC, FewTURE
from tests.samples import logits_of, random_episode, untraced

pytestmark = pytest.mark.usefixtures("float64")

LABELS = np.array([2, 0, 3, 1, 2, 4, 2, 1])  # Classes 0 and 3 are neighbours with one image each; 4 is apart.
MAPS, QUERY = np.split(np.random.default_rng(0).normal(0.5, 1, (13, 2, 3, 7)), [8])
SUPPORT = Support(MAPS, LABELS, num_classes=5)


def dense(method, maps, query):
    """Returns the token weights and the logits, from whole [tokens, tokens] matrices and an explicit gradient."""
    tokens, shots = maps.reshape(-1, 7), np.bincount(LABELS)
    label, tau = np.repeat(LABELS, 6), method.temperature or 0.14
    mask = np.zeros((48, 48))
    for i, j in itertools.product(range(48), repeat=2):
        if shots[label[i]] == shots[label[j]] == 1:
            mask[i, j] = abs(i - j) < method.mask_window and (i // 6 == j // 6 or method.mask_across_images)
        else:
            mask[i, j] = i // 6 == j // 6

    def similarity(images):
        a, b = tokens[:, None], images.reshape(-1, 7)
        if method.similarity == "euclidean":
            return -np.linalg.norm(a - b, axis=2)
        lengths = np.linalg.norm(a, axis=2) * np.linalg.norm(b, axis=1)
        return (a * b).sum(axis=2) / (lengths if method.similarity == "cosine" else 1)

    def classify(similarities, v):
        """Returns logits [K, M], and the derivative [tokens, M] of its own class's by each weight."""
        scores = ((similarities + v[:, None]) / tau).reshape(48, -1, 6)
        if method.aggregation == "mean":
            logits = np.array([scores[label == k].mean(axis=(0, 2)) for k in range(5)])
            return logits, 1 / (6 * shots[label, None] * tau)
        logits = np.array([np.logaddexp.reduce(scores[label == k], axis=(0, 2)) for k in range(5)])
        slopes = np.exp(scores - logits[label, :, None]).sum(axis=2) / tau
        return logits - method.shot_correction * np.log(shots)[:, None], slopes

    v = np.zeros(48)
    for _ in range(method.num_steps):
        logits, slopes = classify(similarity(maps) - 100 * mask, v)
        errors = np.exp(logits - np.logaddexp.reduce(logits)) - np.eye(5)[:, LABELS]
        v -= method.learning_rate * (errors[label] * slopes).mean(axis=1)
    return v.reshape(8, 2, 3), classify(similarity(query), v)[0].T


@pytest.fixture
def small_tiles(change_policy):
    """Blocks of 3 support images and of 2 queries, neither of which divides its count, for an `untraced` method."""
    change_policy(tile_tokens=18, query_tokens=12)


@pytest.mark.parametrize(
    "method",
    [
        FewTURE(mask_window=2, shot_correction=True),
        FewTURE(temperature=3.0, similarity="dot", mask_window=0),
        FewTURE(temperature=20.0, learning_rate=50.0, similarity="euclidean", aggregation="mean"),
    ],
    ids=["corrected", "dot", "mean of distances"],
)
def test_equals_the_dense_equations(method):
    state, (weights, logits) = method.fit(SUPPORT), dense(method, MAPS, QUERY)
    assert np.abs(weights).max() > 1e-3
    np.testing.assert_allclose(method.token_weights(state), weights, rtol=0, atol=1e-8)
    np.testing.assert_allclose(method.predict(state, QUERY), logits, rtol=0, atol=1e-8)


def test_tiles_and_a_band_across_padding_equal_the_dense_equations(small_tiles):
    method = untraced(FewTURE(mask_window=9, mask_across_images=True))
    real = np.insert(np.ones(8, bool), [2, 8], False)
    support = Support(np.insert(MAPS, [2, 8], np.nan, axis=0), np.insert(LABELS, [2, 8], 0), 5, mask=real)
    state, (weights, logits) = method.fit(support), dense(method, MAPS, QUERY)
    np.testing.assert_allclose(method.token_weights(state), np.insert(weights, [2, 8], 0, axis=0), rtol=0, atol=1e-9)
    np.testing.assert_allclose(method.predict(state, QUERY), logits, rtol=0, atol=1e-9)
    assert np.abs(logits - dense(method.replace(mask_across_images=False), MAPS, QUERY)[1]).max() > 1e-3


@pytest.mark.slow
def test_gradients_pass_through_tiles(small_tiles):
    def loss(maps):
        return logits_of(untraced(FewTURE(num_steps=2)), SUPPORT.replace(features=maps), QUERY)[:, 0].sum()

    direction = np.random.default_rng(1).normal(size=MAPS.shape)
    above, below = (dense(FewTURE(num_steps=2), MAPS + h * direction, QUERY)[1][:, 0].sum() for h in (1e-6, -1e-6))
    assert np.vdot(jax.jit(jax.grad(loss))(MAPS), direction) == pytest.approx((above - below) / 2e-6, rel=1e-5)


def test_the_order_of_the_support_does_not_matter():
    order = [1, 0, 5, 7, 3, 6, 4, 2]
    shuffled = Support(MAPS[order], LABELS[order], num_classes=5)
    np.testing.assert_allclose(logits_of(FewTURE(), shuffled, QUERY), logits_of(FewTURE(), SUPPORT, QUERY), atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("similarity", "temperature", "scale"), [("cosine", 5e-4, 1), ("dot", 0.0, 30)])
def test_float32_survives_scores_that_exp_cannot_hold(similarity, temperature, scale):
    method = FewTURE(temperature=temperature, learning_rate=1e-7, similarity=similarity)
    maps, query = (np.float32(scale * x) for x in (MAPS, QUERY))
    _, expected = dense(method, np.float64(maps), np.float64(query))
    assert np.ptp(expected) > 200
    np.testing.assert_allclose(logits_of(method, SUPPORT.replace(features=maps), query), expected, rtol=1e-5)


def test_without_steps_the_support_is_not_compared_with_itself():
    def products(method):
        return str(jax.make_jaxpr(FewTURE.fit)(method, SUPPORT)).count("dot_general")

    assert products(FewTURE(num_steps=0)) == 0 < products(FewTURE(num_steps=1))


@pytest.mark.slow
def test_500_images_need_little_memory():
    maps, query = (jax.ShapeDtypeStruct((size, 14, 14, 384), np.float32) for size in (500, 75))
    compiled = jax.jit(logits_of).lower(FewTURE(), Support(maps, np.arange(500) % 50, 50), query).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


def test_the_default_temperature_serves_only_where_none_is_set():
    support, query = random_episode()
    for given, tau in [
        ({}, 0.14),
        ({"default_temperature": 0.0}, query.shape[-1] ** -0.5),
        ({"temperature": 0.3}, 0.3),
    ]:
        found, expected = (
            logits_of(FewTURE(num_steps=0, **own), support, query) for own in (given, {"temperature": tau})
        )
        np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_a_learned_temperature_replaces_only_the_default():
    tuned = SimpleNamespace(temperature=0.04)
    assert FewTURE(num_steps=3).for_backbone(tuned) == FewTURE(temperature=0.04, num_steps=3)
    for method, backbone in [
        (FewTURE(temperature=0.5), tuned),
        (FewTURE(), SimpleNamespace(temperature=None)),
        (FewTURE(), object()),
        (NCC(), tuned),
    ]:
        assert method.for_backbone(backbone) == method


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"similarity": "euclidian"}, "Did you mean 'euclidean'"),
        ({"aggregation": "max"}, "Choose from: logsumexp, mean"),
        ({"mask_window": -1}, "mask_window must be a whole number"),
        ({"mask_across_images": "no"}, "must be True or False"),
        ({"aggregation": "mean", "shot_correction": True}, "turn shot_correction off"),
        ({"temperature": -1.0}, "temperature must be a finite number"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        FewTURE(**fields).fit(SUPPORT)
