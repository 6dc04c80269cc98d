"""What the baselines and the transductive heads promise beyond the contract."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

from ifr_jax import Classifier, Queries, Support
from ifr_jax.methods import PADDLE, PTMAP, TIM, AlphaTIM, LaplacianShot, Mahalanobis, Probe, SimpleShot
from ifr_jax.methods.registry import describe_method, restore_method
from tests.samples import logits_of, slow_except

TRANSDUCTIVE = ["bd_cspn", "laplacian_shot", "tim", "alpha_tim", "pt_map", "paddle"]


def blobs(shots, channels=20, scale=1.0, num_query=12):
    rng = np.random.default_rng(0)
    labels, centres = np.repeat(range(len(shots)), shots), rng.normal(size=(len(shots), channels))
    classes = np.concatenate([labels, rng.integers(len(shots), size=num_query)])
    vectors = (scale * (3 + centres[classes] + 2 * rng.normal(size=(len(classes), channels)))).astype(np.float32)
    return Support(vectors[: len(labels)], labels, len(shots)), vectors[len(labels) :]


@pytest.mark.filterwarnings("ignore:.*[Ll]ine [Ss]earch")  # scikit-learn says so when only rounding is left.
@pytest.mark.parametrize("shots", [(1, 1), (40, 3, 20)])
@pytest.mark.parametrize(("scale", "penalty"), [(0.01, 0.5), (1.0, 0.5), (30.0, 0.5), (1.0, 1e-6), (1.0, 1e6)])
def test_the_probe_converges_at_any_scale(shots, scale, penalty):
    support, query = blobs(shots, scale=scale)
    rival = LogisticRegression(C=1 / penalty, solver="newton-cg", tol=1e-15, max_iter=1000)
    expected = rival.fit(support.features.astype(float), support.labels).predict_proba(query)
    np.testing.assert_allclose(jax.nn.softmax(logits_of(Probe(penalty), support, query)), expected, atol=1e-3)


def test_simpleshot_subtracts_a_given_mean_and_stores_it():
    support, query = blobs((2, 2))
    method = SimpleShot(mean=np.full(20, 3.0))
    centred = support.replace(features=support.features - 3)
    np.testing.assert_allclose(
        logits_of(method, support, query), logits_of(SimpleShot((0,) * 20), centred, query - 3), atol=1e-5
    )
    assert restore_method(describe_method(method)) == method
    with pytest.raises(ValueError, match="has 2 channels, and the features 20"):
        SimpleShot((1, 2)).fit(support)


def test_a_class_of_one_image_has_half_the_supports_covariance():
    support, query = blobs((1, 4))
    offsets = query - support.features[0]
    expected = -np.sum(offsets @ np.linalg.inv(np.cov(support.features.T) / 2 + np.eye(20)) * offsets, axis=1)
    np.testing.assert_allclose(logits_of(Mahalanobis(), support, query)[:, 0], expected, rtol=1e-4)


def test_a_new_image_counts_its_nearest_neighbour_and_a_pool_image_not_itself():
    support, pool = Support(np.eye(2), [0, 1], 2), np.array([[1, 0.1], [0.1, 1], [0.2, 1]])
    votes = []
    for smoothing in (0.0, 1.0):
        method = LaplacianShot(smoothing, num_neighbours=1, num_steps=1)
        votes.append(method.predict(method.fit(support, unlabelled=Queries(pool)), np.array([pool[0], [1, 0.2]])))
    assert (votes[1] - votes[0]).argmax(axis=1).tolist() == [1, 0]


def test_pt_map_centres_the_support_and_the_pool_each_on_its_own_mean():
    def prepared(x):
        x = normalize(np.sqrt(x + 1e-6))
        return normalize(x - x.mean(axis=0))

    rng, labels = np.random.default_rng(0), np.arange(6) % 3
    labelled, pool = rng.random((6, 8)), rng.random((9, 8)) + np.arange(8) / 4
    centres = np.stack([prepared(labelled)[labels == k].mean(axis=0) for k in range(3)])
    plan = np.exp(-10 * ((prepared(pool)[:, None] - centres) ** 2).sum(axis=2))
    for _ in range(2000):
        plan = normalize(normalize(plan, "l1", axis=0), "l1", axis=1)
    method = PTMAP(num_steps=0)
    logits = method.predict(method.fit(Support(labelled, labels, 3), unlabelled=Queries(pool)), pool)
    np.testing.assert_allclose(jax.nn.softmax(logits), plan, atol=2e-3)


def test_paddles_default_keeps_classes_that_its_authors_weight_loses():
    rng, labels = np.random.default_rng(0), np.arange(80) % 5
    features = 0.7 * rng.normal(size=(5, 32))[labels] + rng.normal(size=(80, 32))
    support, pool = Support(features[:5], labels[:5], 5), features[5:]
    kept = [
        len(np.unique(method.predict(method.fit(support, unlabelled=Queries(pool)), pool).argmax(axis=1)))
        for method in (PADDLE(), PADDLE(prior_weight=1.0))
    ]
    assert kept[0] == 5 > kept[1]


def test_pt_map_fills_the_classes_equally():
    support, query = blobs((2, 2, 2))
    logits = PTMAP().predict(PTMAP().fit(support, unlabelled=Queries(query)), query)
    np.testing.assert_allclose(jax.nn.softmax(logits).sum(axis=0), 4, atol=1e-3)


def test_at_alpha_one_the_entropies_are_shannons():
    logs, shares = jnp.log(jnp.array([[0.2, 0.7], [0.8, 0.3]])), jnp.full(2, 0.5)
    support = Support(np.eye(2), [0, 1], 2, mask=np.ones(2, bool))
    for alpha in (1.0, 1.001):
        np.testing.assert_allclose(
            AlphaTIM(alpha=alpha)._entropies(logs, shares, support), TIM()._entropies(logs, shares, support), atol=1e-3
        )


@pytest.mark.parametrize("name", slow_except(TRANSDUCTIVE, "laplacian_shot"))
def test_a_classifier_with_unlabelled_images_is_saved_whole(bars, vit, tmp_path, name):
    classifier = Classifier(name, backbone=vit).fit(bars, unlabelled=bars)
    classifier.save(tmp_path / "model")
    np.testing.assert_allclose(
        Classifier.load(tmp_path / "model").predict_proba(bars), classifier.predict_proba(bars), atol=1e-5
    )
