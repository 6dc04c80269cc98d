"""What every method promises."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ifr_jax import Queries, Support
from ifr_jax.methods import (
    ANIL,
    BDCSPN,
    DIPA,
    FEAT,
    FRN,
    IFR,
    MAML,
    NCC,
    PADDLE,
    PTMAP,
    R2D2,
    TIM,
    TSA,
    URL,
    AlphaTIM,
    CoPA,
    CoPATSA,
    FewTURE,
    Finetune,
    IFRRelease,
    LaplacianShot,
    Mahalanobis,
    Matching,
    Probe,
    ProtoNet,
    Pyramid,
    PyramidPool,
    SimpleShot,
)
from ifr_jax.methods.registry import METHODS
from tests.samples import TwoBlocks, TwoLayers, as_if_trained, logits_of, random_episode, slow_except, untraced

LIVE = {"alpha": 0.5, "init_scale": 1.0, "weight_decay": 0.01, "num_steps": 4}
LAYERS, BLOCKS = jax.tree.map(np.float64, (TwoLayers(), TwoBlocks()))
CASES = {
    "ncc": NCC(),
    "url": URL(learning_rate=0.5, num_steps=4),
    "ifr": IFR(**LIVE),
    "ifr_shortcut": IFR(weight_decay=0.01, num_steps=4).specialize(random_episode()[0]),
    "ifr_ablated": IFR(**LIVE, num_views=0, init="xavier", batch_norm=False, fusion="max"),
    "ifr_no_attention": IFR(**LIVE, attention="none", fusion="average"),
    "ifr_release": IFRRelease(**LIVE),
    "ifr_release_linear": IFRRelease(**LIVE, attention="linear"),
    "copa": CoPA(learning_rate=0.02, num_steps=4),
    "tsa": TSA(num_steps=3).for_backbone(LAYERS),
    "pyramid": Pyramid(),
    "pyramid_pool": PyramidPool(),
    "fewture": FewTURE(temperature=0.3, num_steps=4, mask_window=2),
    "fewture_ablated": FewTURE(temperature=8.0, num_steps=2, aggregation="mean", similarity="euclidean"),
    "simpleshot": SimpleShot(),
    "probe": Probe(penalty=0.1),
    "mahalanobis": Mahalanobis(),
    "bd_cspn": BDCSPN(),
    "laplacian_shot": LaplacianShot(smoothing=0.7, num_steps=3),
    "tim": TIM(learning_rate=0.02, num_steps=4),
    "alpha_tim": AlphaTIM(learning_rate=0.02, alpha=3.0, num_steps=4),
    "pt_map": PTMAP(num_steps=3),
    "paddle": PADDLE(num_steps=3),
    "finetune": Finetune(learning_rate=0.01, num_steps=3).for_backbone(LAYERS),
    "finetune_lora": Finetune(learning_rate=0.01, tuned="lora", rank=2, num_steps=3).for_backbone(LAYERS),
    "dipa": DIPA(anchor_learning_rate=0.5, sharpness=4.0, num_tuned=1, num_joined=1, num_steps=3).for_backbone(BLOCKS),
    "copa_tsa": CoPATSA(adapter_learning_rate=0.01, layers=(), num_steps=3).for_backbone(LAYERS),
}
LEARNED = {
    "protonet": ProtoNet(rank=4),
    "matching": Matching(rank=4),
    "r2d2": R2D2(ridge=0.5),
    "frn": FRN(),
    "feat": FEAT(scale=0.5, rank=4),
    "anil": ANIL(num_steps=2, rank=4),
    "maml": MAML(learning_rate=0.5, num_steps=2, learns_rates=True).for_backbone(LAYERS),
}
CASES |= {name: jax.tree.map(np.float64, as_if_trained(method, num_channels=6)) for name, method in LEARNED.items()}
TRANSDUCTIVE = [name for name, case in CASES.items() if case.needs.unlabelled]

pytestmark = pytest.mark.usefixtures("float64")


@pytest.fixture(params=slow_except(CASES, "ncc", "url"))
def method(request):
    return CASES[request.param]


def objective(variables, support):
    """A cross-entropy of the first 4 queries, and all logits."""
    method, maps, views, query = variables
    logits = logits_of(method, support.replace(features=maps, views=views), query)
    return -jax.nn.log_softmax(logits[:4])[jnp.arange(4), jnp.array([0, 1, 2, 1])].sum(), logits


value_of, gradient_of = jax.jit(objective), jax.jit(jax.grad(objective, has_aux=True))


def padded(support, query, filler, label):
    """Puts padding before, among and after the support's images, and adds two classes and a query."""
    at = [0, 2, 6]
    support = Support(
        np.insert(support.features, at, filler, axis=0),
        np.insert(support.labels, at, label),
        num_classes=5,
        views=np.insert(support.views, at, filler, axis=1),
        mask=np.insert(np.ones(6, bool), at, False),
    )
    return support, np.insert(query, 4, filler, axis=0)


def test_the_suite_covers_every_method_and_path():
    assert set(METHODS) <= set(CASES)
    assert {method.path for method in CASES.values()} == {None, "dense", "shortcut", "no attention", "auto", "linear"}


@pytest.mark.parametrize(("filler", "label"), [(0.0, 0), (np.nan, 4), (np.inf, -7), (1e30, 99)])
def test_padding_changes_neither_logits_nor_gradients(method, filler, label):
    support, query = random_episode()
    expected, expected_logits = gradient_of((method, support.features, support.views, query), support)
    support, query = padded(support, query, filler, label)
    (by_method, by_maps, by_views, by_query), logits = gradient_of(
        (method, support.features, support.views, query), support
    )

    np.testing.assert_allclose(logits[:4, :3], expected_logits, atol=1e-9)
    np.testing.assert_array_equal(jax.nn.softmax(logits[:4])[:, 3:], 0)
    real = support.mask
    found, _ = ravel_pytree((by_method, by_maps[real], by_views[:, real], by_query[:4]))
    np.testing.assert_allclose(found, ravel_pytree(expected)[0], atol=1e-7, equal_nan=False)
    np.testing.assert_array_equal(ravel_pytree((by_maps[~real], by_views[:, ~real], by_query[4]))[0], 0)


def pooled_objective(variables, mask, support, query):
    method, pool = variables
    logits = method.predict(method.fit(support, unlabelled=Queries(pool, mask)), query)
    return -jax.nn.log_softmax(logits)[:, 0].sum(), logits


@pytest.mark.parametrize("name", slow_except(TRANSDUCTIVE, "bd_cspn"))
@pytest.mark.parametrize("filler", [0.0, np.nan, 1e30])
def test_padding_or_permuting_the_unlabelled_images_changes_nothing(name, filler):
    support, query = random_episode()
    pool = np.concatenate([query[:2], random_episode(1)[0].features])
    gradient = jax.jit(jax.grad(pooled_objective, has_aux=True))
    (by_method, by_pool), logits = gradient((CASES[name], pool), np.ones(8, bool), support, query)
    assert np.abs(logits - CASES[name].predict(CASES[name].fit(support), query)).max() > 1e-3

    order, at = np.random.default_rng(0).permutation(8), [0, 3, 3, 8]
    mixed, mask = np.insert(pool[order], at, filler, axis=0), np.insert(np.ones(8, bool), at, False)
    (by_method_now, by_mixed), logits_now = gradient((CASES[name], mixed), mask, support, query)
    np.testing.assert_allclose(logits_now, logits, atol=1e-9, equal_nan=False)
    found, expected = ravel_pytree((by_method_now, by_mixed[mask]))[0], ravel_pytree((by_method, by_pool[order]))[0]
    np.testing.assert_allclose(found, expected, atol=1e-7, equal_nan=False)
    np.testing.assert_array_equal(by_mixed[~mask], 0)


@pytest.mark.parametrize("name", slow_except(TRANSDUCTIVE, "bd_cspn"))
@pytest.mark.parametrize("num_real", [0, 1])
def test_hardly_any_unlabelled_images_give_finite_logits_and_gradients(name, num_real):
    support, query = random_episode()
    gradient = jax.jit(jax.grad(pooled_objective, has_aux=True))
    assert np.isfinite(ravel_pytree(gradient((CASES[name], query), np.arange(4) < num_real, support, query))[0]).all()


def test_vmap_equals_a_loop(method):
    episodes = [(jax.tree.map(lambda x, k=k: x / (1 + k), method), *random_episode(k)) for k in range(3)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *episodes)
    expected = [logits_of(*episode) for episode in episodes]
    np.testing.assert_allclose(jax.jit(jax.vmap(logits_of))(*stacked), expected, atol=1e-9, equal_nan=False)


def test_queries_are_independent(method):
    support, query = random_episode()
    state = method.fit(support, unlabelled=Queries(query))
    crowd = np.concatenate([query[:1], 100 * np.random.default_rng(0).random((49, *query.shape[1:]))])
    crowd[7] = np.nan
    logits = method.predict(state, crowd)
    np.testing.assert_allclose(logits[:1], method.predict(state, query[:1]), atol=1e-9, equal_nan=False)
    assert np.flatnonzero(np.isnan(logits).any(axis=1)).tolist() == [7]


def test_gradients_match_finite_differences(method):
    support, query = random_episode()
    variables = (method, support.features, support.views, query)
    gradients = jax.tree.leaves(gradient_of(variables, support)[0])
    leaves, structure = jax.tree.flatten(variables)
    rng, step = np.random.default_rng(0), 1e-6

    for index, leaf in enumerate(leaves):
        # Scaling by the leaf leaves the dead channel at zero, where the "max" fusion has a kink.
        direction = leaf * rng.normal(size=np.shape(leaf)) if np.ndim(leaf) else leaf
        moved = ([*leaves[:index], leaf + sign * step * direction, *leaves[index + 1 :]] for sign in (1, -1))
        above, below = (float(value_of(structure.unflatten(values), support)[0]) for values in moved)
        assert np.vdot(gradients[index], direction) == pytest.approx((above - below) / (2 * step), rel=1e-4, abs=1e-7)
    assert np.abs(gradients[-3]).max() > 1e-3


def test_new_hyperparameters_compile_nothing(method, caplog):
    support, query = random_episode()
    method = untraced(method)
    changed = jax.tree.map(lambda x: 0.5 * x, method)
    with jax.log_compiles():
        before = logits_of(method, support, query)
        assert "Compiling" in caplog.text
        caplog.clear()
        after = logits_of(changed, support, query)
        assert "Compiling" not in caplog.text
    assert np.allclose(before, after) == (not jax.tree.leaves(method))

    chex.clear_trace_counter()
    inside_jit = jax.jit(chex.assert_max_traces(logits_of, n=1))
    for one in (method, changed):
        inside_jit.trace(one, support, query)


def test_nothing_survives_an_episode(method):
    first = logits_of(method, *random_episode(0))
    logits_of(method, *random_episode(1))
    np.testing.assert_array_equal(logits_of(method, *random_episode(0)), first)


def test_the_stated_needs_are_enough(method):
    support, query = random_episode()
    reduce = method.needs.representation.of
    least = support.replace(features=reduce(support.features), views=support.views if method.needs.num_views else None)
    np.testing.assert_allclose(logits_of(method, least, reduce(query)), logits_of(method, support, query), atol=1e-9)


def test_labels_and_mask_may_be_lists_under_jit():
    support, query = random_episode()
    listed = support.replace(labels=support.labels.tolist(), mask=[True] * 6)
    np.testing.assert_allclose(jax.jit(logits_of)(NCC(), listed, query), logits_of(NCC(), support, query), atol=1e-9)


def test_logits_of_the_wrong_shape_are_not_broadcast():
    class OneRow(NCC):
        def _predict(self, learned, features):
            return super()._predict(learned, features)[:1]

    with pytest.raises(AssertionError, match=r"must return logits \[Q, K\]"):
        logits_of(OneRow(), *random_episode())
