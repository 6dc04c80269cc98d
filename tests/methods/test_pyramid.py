"""Pyramid against its equations: on every backbone, on large supports, and with unlabelled images."""

import jax
import numpy as np
import pytest
import scipy.special
import scipy.stats
from flax import nnx

from ifr_jax import Classifier, Preprocessing, Queries, Support
from ifr_jax.backbones import Outputs, Stage
from ifr_jax.backbones.models.resnet import ResNet18, ResNetArchitecture
from ifr_jax.backbones.models.swin import Swin, SwinArchitecture
from ifr_jax.backbones.models.vit import ViT, ViTArchitecture
from ifr_jax.methods import NCC, Pyramid, PyramidPool, pyramid, pyramid_features, pyramid_pool
from ifr_jax.methods.pyramid import LEARNED, fit_with_folds, log_prior
from ifr_jax.methods.pyramid_features import GROUPS, STAGES, Stages
from tests.samples import OneLayer, logits_of, untraced


def episode(shots, informative=(0, 1, 2), seed=0, signal=1):
    """Returns a support of three groups, of which only some tell the classes apart, and 20 queries a class."""
    rng = np.random.default_rng(seed)
    labels = np.concatenate([np.repeat(np.arange(len(shots)), n) for n in (shots, 20)])
    centres = [signal * rng.normal(size=(len(shots), 24)) * (g in informative) for g in range(3)]
    groups = [3 + centre[labels] + rng.normal(size=(len(labels), 24)) for centre in centres]
    size = sum(shots)
    support, query = (Stages(tuple(x[part] for x in groups), "output") for part in (slice(size), slice(size, None)))
    return Support(support, labels[:size], len(shots)), query, labels[size:]


def unit(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def in_its_space(method, support, query, strength):
    """Returns the support's and the queries' joined vectors, by the documented steps."""
    labels, pairs = support.labels, zip(support.features.groups, query.groups, strict=True)

    def balanced_mean(x):
        return np.mean([x[: len(labels)][labels == k].mean(axis=0) for k in range(support.num_classes)], axis=0)

    def placed(x):
        variance = balanced_mean((x - balanced_mean(x)) ** 2)
        return unit((x - balanced_mean(x)) / np.sqrt(1 + strength * variance / variance.mean()))

    groups = [placed(np.asarray(x)) for x in pyramid_features.compress([jax.numpy.vstack(pair) for pair in pairs])]
    z = np.hstack([np.sqrt(w) * x for w, x in zip(method.group_weights(method.fit(support)), groups, strict=True)])
    return np.split(z, [len(labels)])


def means_and_deviations(z, labels):
    means = np.stack([z[labels == k].mean(axis=0) for k in range(labels.max() + 1)])
    return means, z - means[labels]


@pytest.mark.parametrize("limits", [{}, {"_MAX_SMALL": 0}, {"_MAX_SMALL": 0, "_MAX_GRAM_SIZE": 0}])
def test_it_is_the_discriminant_of_its_docstring(float64, monkeypatch, limits):
    for name, limit in limits.items():
        monkeypatch.setattr(pyramid, name, limit)
    shots, method = np.array([1, 30, 3]), untraced(Pyramid())
    support, query, _ = episode(shots)
    z, queries = in_its_space(method, support, query, strength=2)
    means, deviations = means_and_deviations(z, support.labels)
    ridge = LEARNED.ridge * 31**LEARNED.freedom_power
    inverse = np.linalg.inv(np.eye(72) + deviations.T @ deviations / ridge)
    distances = np.einsum("qkd,de,qke->qk", queries[:, None] - means, inverse, queries[:, None] - means)

    scale = 5 / np.sqrt(np.diag(means @ inverse @ means.T).mean())
    rest = logits_of(method, support, query) / scale + distances - np.diag(queries @ inverse @ queries.T)[:, None]
    noise = rest * shots / (LEARNED.noise_allowance + LEARNED.centre_allowance / 3)
    np.testing.assert_allclose(noise, noise[0, 0], atol=1e-7)
    eigenvalues = np.linalg.eigvalsh(deviations @ deviations.T)[-31:]
    assert noise[0, 0] == pytest.approx(scipy.stats.hmean(eigenvalues + ridge) - ridge, rel=0.1)


def with_views(kind, shots, seed):
    """Returns an episode whose three views are new images of the same class, or else of the next one."""
    support, query, labels = episode((shots + 3 * shots,) * 4, seed=seed, signal=0.4)
    rows = np.arange(16 * shots).reshape(4, 4, shots).swapaxes(0, 1)
    views = np.roll(rows[1:], int(kind == "of the next class"), axis=1).reshape(3, -1)
    plain = Support(part(support.features, rows[0].ravel()), support.labels[rows[0].ravel()], 4)
    viewed = plain.features.replace(views=tuple(part(support.features, own).groups for own in views))
    return plain, plain.replace(features=viewed), query, labels


@pytest.mark.parametrize(("kind", "least"), [("of the same class", 0.04), ("of the next class", -0.02)])
def test_views_help_if_they_keep_the_class_and_are_ignored_if_they_do_not(kind, least):
    def gain(seed):
        *supports, query, labels = with_views(kind, 5, seed)
        before, after = (np.mean(logits_of(Pyramid(), own, query).argmax(axis=1) == labels) for own in supports)
        return after - before

    assert np.mean([gain(seed) for seed in range(10)]) > least


def test_without_classmates_a_view_that_moves_an_image_far_is_ignored():
    rng = np.random.default_rng(0)
    images, moves = unit(rng.normal(size=(2, 6, 200)).reshape(12, -1)).reshape(2, 6, -1)

    def worth(length):
        rows = np.vstack([images, images + length * moves])
        return pyramid.view_worths(jax.numpy.asarray(rows @ rows.T), jax.numpy.eye(6), 0.0)[1]

    assert worth(0.6) > 0.95 and worth(1.2) < 0.01


def test_folds_that_share_their_products_are_fits_without_those_images():
    support = with_views("of the same class", 5, 0)[1].replace(mask=np.ones(20, bool))
    folds = np.array([-1, 0, 1, 2, 2] * 4)
    state, held_out = fit_with_folds(Pyramid(), support, folds)
    whole = logits_of(Pyramid(), support, support.features)
    np.testing.assert_allclose(Pyramid().predict(state, support.features), whole, atol=0.01)
    assert np.isnan(held_out[folds < 0]).all()
    apart = np.array([logits_of(Pyramid(), support.replace(mask=folds != fold), support.features) for fold in range(3)])
    apart = apart[folds, np.arange(20)]
    own, apart, seen = ((x - x.mean(axis=1, keepdims=True))[folds >= 0] for x in (held_out, apart, whole))
    assert np.abs(own - apart).mean() < np.abs(seen - apart).mean() / 2  # Only the frame has seen the fold.


def test_weights_follow_the_evidence_unless_held_at_the_prior():
    support = episode((9, 9, 9), informative=(2,))[0]
    free, held = (method.group_weights(method.fit(support)) for method in (Pyramid(), Pyramid(prior_strength=1e30)))
    assert free[2] > 0.7 > held[2]


@pytest.mark.parametrize("family", ["tokens", "four stages"])
def test_the_prior_turns_to_shallow_groups_when_the_last_stage_sees_little_difference(family):
    depths = np.array([group.quarter for group in GROUPS[family]])

    def mean_depth(spread, trust):
        return np.exp(log_prior(LEARNED, family, jax.numpy.full(len(depths), spread), trust)) @ depths

    assert mean_depth(0.05, trust=0.0) < mean_depth(0.8, trust=0.0) - 1
    assert mean_depth(0.05, trust=1.0) == pytest.approx(mean_depth(0.8, trust=1.0))


@pytest.mark.slow
def test_many_images_of_one_class_do_not_erase_a_rare_one():
    def recalls(shots, seed):
        support, query, labels = episode(shots, seed=seed, signal=0.25)
        return (logits_of(Pyramid(), support, query).argmax(axis=1) == labels).reshape(2, -1).mean(axis=1)

    even, uneven = (np.mean([recalls(shots, seed) for seed in range(40)], axis=0) for shots in ((3, 3), (3, 60)))
    assert even[0] < 0.8 and uneven[0] > even[0] - 0.03 and uneven[1] > 0.55


@pytest.mark.slow
def test_a_joint_backbone_leans_on_the_member_that_tells_the_classes_apart():
    useless, useful = (episode((5, 5, 5), informative)[0] for informative in ((), (0, 1, 2)))
    support = useful.replace(features=Stages(useless.features.groups + useful.features.groups, "output+output"))
    assert Pyramid().group_weights(Pyramid().fit(support))[3:].sum() > 0.95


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
    np.testing.assert_allclose(pyramid_features.grid(jax.numpy.ones_like(maps), 4), np.ones((1, 16)), atol=1e-6)
    np.testing.assert_allclose(pyramid_features.centre(maps), pyramid_features.centre(maps[:, ::-1, ::-1]), atol=1e-6)
    np.testing.assert_allclose(
        pyramid_features.grid(maps, 3), pyramid_features.grid(maps[:, ::-1, ::-1], 3)[:, ::-1], atol=1e-6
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
    found = jax.eval_shape(STAGES.of, jax.eval_shape(module.outputs, backbone, np.zeros((2, 32, 32, 3), np.float32)))
    assert [(group.ndim, len(group)) for group in found.groups] == [(2, 2)] * len(GROUPS[found.family])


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
def test_the_stages_parts_choose_the_groups(summaries, has_midway, family):
    rng = np.random.default_rng(0)
    maps, vectors = jax.device_put((rng.random((4, 2, 3, 3, 6), np.float32), rng.random((4, 2, 5), np.float32)))
    stages = [Stage(maps[n], vectors[n] if n in summaries else None, maps[n] if has_midway else None) for n in range(4)]
    found = STAGES.of(Outputs(maps[3], stages=tuple(stages)))
    assert found.family == family
    if family == "tokens":
        np.testing.assert_array_equal(found.groups[0], vectors[3])
        np.testing.assert_array_equal(found.groups[2], vectors[2] if 2 in summaries else maps[2].mean(axis=(1, 2)))


def part(stages, rows):
    return jax.tree.map(lambda x: x[rows], stages)


def with_pool(method, support, pool, query):
    return method.predict(method.fit(support, unlabelled=Queries(pool)), query)


@pytest.mark.slow
def test_it_is_the_regression_of_its_docstring(float64):
    (support, pool, _), method = episode((2, 3, 1), signal=0.4), PyramidPool()
    alone, (anchors, z) = logits_of(Pyramid(), support, pool), in_its_space(Pyramid(), support, pool, strength=2)
    neighbours = np.exp(method.closeness * z @ z.T) * (1 - np.eye(len(z)))
    for axis in (1, 0, 1, 0, 1, 0, 1):
        neighbours /= neighbours.sum(axis=axis, keepdims=True)
    guesses, kept = scipy.special.softmax(method.sharpness * alone, axis=1), 0.5 * 3 / (3 + 87.8 * 0.04)
    targets = neighbours @ guesses - (1 - kept) * guesses.mean(axis=0) - kept / 3
    curvature = np.eye(72) + z.T @ z / method.pool_ridge + anchors.T @ anchors / 0.03
    correction = np.linalg.solve(curvature, z.T @ targets / method.pool_ridge)
    expected = alone + method.pool_weight * z @ correction
    np.testing.assert_allclose(with_pool(method, support, pool, pool), expected, atol=1e-7)


@pytest.mark.slow
def test_without_a_pool_it_is_pyramid():
    support, query, _ = episode((2, 3, 1))
    alone = PyramidPool().predict(PyramidPool().fit(support), query)
    np.testing.assert_allclose(alone, logits_of(Pyramid(), support, query), atol=1e-5)


@pytest.mark.slow
def test_a_large_pool_is_the_mean_of_its_blocks(float64, monkeypatch):
    support, pool, _ = episode((2, 3, 1), signal=0.4)
    blocks = np.split(np.random.default_rng(0).permutation(60)[:59], [20, 40])
    each = [with_pool(PyramidPool(), support, part(pool, block), pool) for block in blocks]
    monkeypatch.setattr(pyramid_pool, "_BLOCK", 20)
    found = with_pool(untraced(PyramidPool()), support, part(pool, np.concatenate(blocks)), pool)
    np.testing.assert_allclose(found, np.average(each, axis=0, weights=[20, 20, 19]), atol=1e-7)


@pytest.mark.parametrize("num_present", [2, 4])
@pytest.mark.slow
def test_the_pool_helps_whether_or_not_it_has_every_class(num_present):
    def gain(seed):
        support, query, labels = episode((2,) * 4, seed=seed, signal=0.5)
        query, labels = part(query, labels < num_present), labels[labels < num_present]
        helped, alone = with_pool(PyramidPool(), support, query, query), logits_of(Pyramid(), support, query)
        return np.mean(helped.argmax(axis=1) == labels) - np.mean(alone.argmax(axis=1) == labels)

    assert np.mean([gain(seed) for seed in range(20)]) > 0.02


@pytest.mark.slow
def test_a_pool_that_lacks_some_classes_does_not_harm_them():
    def gain(seed):
        support, query, labels = episode((1,) * 4, seed=seed, signal=0.5)
        pool, query, labels = part(query, np.arange(0, 40, 2)), part(query, slice(1, None, 2)), labels[1::2]
        helped, alone = with_pool(PyramidPool(), support, pool, query), logits_of(Pyramid(), support, query)
        return np.mean(helped.argmax(axis=1) == labels) - np.mean(alone.argmax(axis=1) == labels)

    assert np.mean([gain(seed) for seed in range(40)]) > -0.005


@pytest.mark.slow
def test_the_memory_beside_the_pool_does_not_grow_with_its_square():
    def working_bytes(size):
        support, pool = (Stages((jax.ShapeDtypeStruct((n, 64), "float32"),) * 3, "output") for n in (10, size))
        lowered = jax.jit(PyramidPool().fit).lower(Support(support, np.arange(10) % 5, 5), unlabelled=Queries(pool))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_bytes(100_000) < 2.1 * working_bytes(50_000)


@pytest.mark.slow
def test_a_classifier_given_a_pool_keeps_pyramids_settings_and_can_be_saved(bars, vit, tmp_path):
    classifier = Classifier(Pyramid(ridge=0.5), vit).fit(bars, unlabelled=bars)
    assert classifier.model_.method == PyramidPool(ridge=0.5)
    classifier.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(bars), classifier.predict_proba(bars), atol=1e-6)
    assert type(loaded.fit(bars).model_.method) is Pyramid
