"""Pyramid with unlabelled images: its equation, its blocks, and its place in the classifier."""

import jax
import numpy as np
import pytest
import scipy.special

from ifr_jax import Classifier, Queries, Support
from ifr_jax.methods import Pyramid, PyramidPool, pyramid_pool
from ifr_jax.methods.pyramid_features import Stages
from tests.methods.test_pyramid import episode, in_its_space
from tests.samples import logits_of, untraced

pytestmark = pytest.mark.slow


def part(stages, rows):
    return jax.tree.map(lambda x: x[rows], stages)


def with_pool(method, support, pool, query):
    return method.predict(method.fit(support, unlabelled=Queries(pool)), query)


def test_it_is_the_regression_of_its_docstring(float64):
    (support, pool, _), method = episode((2, 3, 1), signal=0.4), PyramidPool()
    alone, (anchors, z) = logits_of(Pyramid(), support, pool), in_its_space(Pyramid(), support, pool, strength=2)
    neighbours = np.exp(method.closeness * z @ z.T) * (1 - np.eye(len(z)))
    for axis in (1, 0, 1, 0, 1, 0, 1):
        neighbours /= neighbours.sum(axis=axis, keepdims=True)
    targets = neighbours @ scipy.special.softmax(method.sharpness * alone, axis=1) - 1 / 3
    curvature = np.eye(72) + z.T @ z / method.pool_ridge + anchors.T @ anchors / 0.03
    correction = np.linalg.solve(curvature, z.T @ targets / method.pool_ridge)
    expected = alone + method.pool_weight * z @ correction
    np.testing.assert_allclose(with_pool(method, support, pool, pool), expected, atol=1e-7)


def test_without_a_pool_it_is_pyramid():
    support, query, _ = episode((2, 3, 1))
    alone = PyramidPool().predict(PyramidPool().fit(support), query)
    np.testing.assert_allclose(alone, logits_of(Pyramid(), support, query), atol=1e-5)


def test_a_large_pool_is_the_mean_of_its_blocks(float64, monkeypatch):
    support, pool, _ = episode((2, 3, 1), signal=0.4)
    blocks = np.split(np.random.default_rng(0).permutation(60)[:59], [20, 40])
    each = [with_pool(PyramidPool(), support, part(pool, block), pool) for block in blocks]
    monkeypatch.setattr(pyramid_pool, "_BLOCK", 20)
    found = with_pool(untraced(PyramidPool()), support, part(pool, np.concatenate(blocks)), pool)
    np.testing.assert_allclose(found, np.average(each, axis=0, weights=[20, 20, 19]), atol=1e-7)


@pytest.mark.parametrize("num_present", [2, 4])
def test_the_pool_helps_whether_or_not_it_has_every_class(num_present):
    def gain(seed):
        support, query, labels = episode((2,) * 4, seed=seed, signal=0.5)
        query, labels = part(query, labels < num_present), labels[labels < num_present]
        helped, alone = with_pool(PyramidPool(), support, query, query), logits_of(Pyramid(), support, query)
        return np.mean(helped.argmax(axis=1) == labels) - np.mean(alone.argmax(axis=1) == labels)

    assert np.mean([gain(seed) for seed in range(20)]) > 0.02


def test_the_memory_beside_the_pool_does_not_grow_with_its_square():
    def working_bytes(size):
        support, pool = (Stages((jax.ShapeDtypeStruct((n, 64), "float32"),) * 3, "output") for n in (10, size))
        lowered = jax.jit(PyramidPool().fit).lower(Support(support, np.arange(10) % 5, 5), unlabelled=Queries(pool))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(100_000) < 2.1 * working_bytes(50_000)


def test_a_classifier_given_a_pool_keeps_pyramids_settings_and_can_be_saved(bars, vit, tmp_path):
    classifier = Classifier(Pyramid(ridge=0.5), vit).fit(bars, unlabelled=bars)
    assert classifier.model_.method == PyramidPool(ridge=0.5)
    classifier.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(bars), classifier.predict_proba(bars), atol=1e-6)
    assert type(loaded.fit(bars).model_.method) is Pyramid
