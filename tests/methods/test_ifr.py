"""IFR's ablations against a plain implementation, its attention's blocks, and when it may take its shortcut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ifr_jax import Support
from ifr_jax.methods import IFR, IFRRelease
from tests.samples import logits_of, random_episode, untraced

LIVE = {"alpha": 0.5, "init_scale": 1.0, "learning_rate": 1.0, "weight_decay": 0.01, "num_steps": 3}


def plain_ifr(method, support, query, key):
    """The paper's equations one by one, with no folding, blocks, moments, masks or Optax."""
    maps, size = support.features, support.features.shape[-1]
    rows = (support.views if method.num_views else maps).reshape(-1, size)
    join = {
        "scaled_sum": lambda x, r: x + method.alpha * r,
        "sum": jnp.add,
        "average": lambda x, r: (x + r) / 2,
        "max": jnp.maximum,
    }[method.fusion]

    def logits(matrices, images=None):
        w, wq, wk, wv = matrices

        def fuse(x):
            return join(x, jax.nn.softmax((x @ wq) @ (rows @ wk).T / size**0.5) @ (rows @ wv))

        fused = join(maps, support.views[0]) if method.attention == "none" else fuse(maps)
        others = fused if images is None else images if method.attention == "none" else fuse(images)
        if method.batch_norm:
            mean, deviation = fused.mean((0, 1, 2)), jnp.sqrt(fused.var((0, 1, 2)) + 1e-5)
            fused, others = (fused - mean) / deviation, (others - mean) / deviation
        vectors = others.mean((1, 2)) @ w
        centres = jnp.stack([(fused.mean((1, 2)) @ w)[support.labels == k].mean(0) for k in range(3)])
        return 10 * vectors @ centres.T / jnp.outer(jnp.linalg.norm(vectors, axis=1), jnp.linalg.norm(centres, axis=1))

    gradient = jax.jit(jax.grad(lambda m: -jax.nn.log_softmax(logits(m))[np.arange(len(maps)), support.labels].mean()))
    starts = [np.eye(size)] * 4
    if method.init == "xavier":
        starts = [jax.random.normal(k, (size, size)) * (2 / (size + size)) ** 0.5 for k in jax.random.split(key, 4)]
    matrices = np.stack(starts) * np.array([1, *[method.init_scale] * 3])[:, None, None]
    squares = updates = 0
    for _ in range(method.num_steps):
        g = np.asarray(gradient(matrices)) + method.weight_decay * matrices
        squares = 0.9 * squares + 0.1 * g**2
        delta = g * np.sqrt((updates + 1e-6) / (squares + 1e-6))
        updates = 0.9 * updates + 0.1 * delta**2
        matrices = matrices - method.learning_rate * delta
    return jax.jit(logits)(matrices, query)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"num_views": 3},
        {"num_views": 0},
        {"init": "xavier", "init_scale": 0.7},
        {"batch_norm": False},
        *({"fusion": fusion, "attention": mode} for fusion in ("sum", "average", "max") for mode in ("auto", "none")),
    ],
    ids=str,
)
def test_ablation_matches_the_equations(options, float64):
    method, key = IFR(**LIVE | options), jax.random.key(3)
    support, query = random_episode(num_views=max(1, method.num_views))
    logits = logits_of(method, support, query, key)
    np.testing.assert_allclose(logits, plain_ifr(method, support, query, key), atol=1e-8)
    assert np.abs(logits - logits_of(IFR(**LIVE), *random_episode())).max() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("method", [IFR(**LIVE), IFRRelease(**LIVE)], ids=["ifr", "ifr_release"])
def test_blocks_and_recomputation_change_nothing(method, float64, change_policy):
    support, query = random_episode(shots=(2, 3, 2))

    def value_and_gradient():
        fresh = untraced(method)
        both = jax.jit(jax.value_and_grad(lambda x: logits_of(fresh, support.replace(features=x), query).var()))
        return both(support.features), both.trace(support.features).jaxpr

    whole, program = value_and_gradient()
    change_policy(attention_rows=18, kept_attention_bytes=0)  # Two blocks of 3 images, and one image left over.
    blocked, other_program = value_and_gradient()
    assert str(other_program).count("dot_general") > str(program).count("dot_general")
    for found, expected in zip(blocked, whole, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-8, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", [IFR(attention="dense"), IFRRelease(attention="dense")], ids=["ifr", "ifr_release"])
@pytest.mark.parametrize("size", [384, 500])
def test_large_episodes_need_less_than_the_whole_attention_of_500_images(method, size):
    maps = jax.ShapeDtypeStruct((size, 6, 6, 512), np.float32)
    support = Support(maps, np.arange(size) % 50, 50, jax.ShapeDtypeStruct((1, *maps.shape), np.float32))
    usage = jax.jit(logits_of).lower(method, support, maps).compile().memory_analysis()
    assert usage.temp_size_in_bytes < 4 * (500 * 36) ** 2


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s, q: IFR(fusion="mx"), "Did you mean 'max'"),
        (lambda s, q: IFR(attention="shortcut"), "auto, dense, none"),
        (lambda s, q: IFR(batch_norm="false"), "must be True or False"),
        (lambda s, q: IFR().fit(s.replace(features=s.features * np.nan)), "features that are not finite"),
        (lambda s, q: IFR(num_steps=2.5), "num_steps must be a whole number"),
        (lambda s, q: IFR(augmentations=("blur",)), "Unknown augmentation 'blur'"),
        (lambda s, q: IFR(augmentations="crop"), "must be a tuple"),
        (lambda s, q: IFR(attention="none", num_views=2), "set num_views to 1"),
        (lambda s, q: IFRRelease(num_views=0), "num_views must be a whole number of at least 1"),
        (lambda s, q: IFR(learning_rate=-1.0).fit(s), "learning_rate must be a finite number"),
        (lambda s, q: IFR(alpha="big").fit(s), "alpha must be a finite number"),
        (lambda s, q: IFR(**LIVE).fit(s.replace(views=None)), "needs augmented views"),
        (lambda s, q: IFR().fit(s.replace(views=s.views[0])), r"views need shape \[V, 6, H, W, 6\]"),
        (lambda s, q: IFR().fit(s.replace(features=s.features.mean((1, 2)))), "give it maps"),
        (lambda s, q: IFR().fit(s.replace(features=s.features[:, 0])), r"not shape \(6, 3, 6\)"),
        (lambda s, q: IFR().fit(s.replace(labels=s.labels[1:])), r"labels needs shape \(6,\)"),
        (lambda s, q: IFR().fit(s.replace(labels=s.labels + 1)), "these run from 1 to 3"),
        (lambda s, q: IFR().fit(s.replace(labels=list("aabbcc"))), "must be integers"),
        (lambda s, q: IFR().fit(s.replace(mask=np.zeros(6, bool))), "no real image"),
        (lambda s, q: logits_of(IFR(), s, q[..., :4]), "queries have 4 channels"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(*random_episode())


def test_the_attention_weights_give_the_reconstruction():
    support, query = random_episode()
    state = (method := IFR(alpha=0.5, init_scale=1.0, num_steps=2)).fit(support)
    attend = state.learned.reconstruction
    found = method.attention_weights(state, query) @ attend.rows @ attend.projections.value
    np.testing.assert_allclose(found, attend(jax.numpy.float32(query)), atol=1e-5)


def random_trial(seed):
    """Draws settings on both sides of the rule, and features of any size with faint channels."""
    rng = np.random.default_rng(seed)

    def log_uniform(low, high, size=None):
        return 10 ** rng.uniform(np.log10(low), np.log10(high), size)

    support, query = random_episode(seed, shots=(1, 4, 3, 2), channels=16)
    scale = log_uniform(0.03, 100) * np.where(rng.random(16) < 0.3, log_uniform(1e-5, 1, 16), 1)
    view_scale = scale * rng.choice([1, 1, 30])
    method = IFR(
        alpha=log_uniform(1e-5, 10),
        init_scale=log_uniform(1e-6, 1) if rng.random() < 0.5 else 1e-4,
        learning_rate=log_uniform(0.01, 3),
        weight_decay=log_uniform(0.01, 30) if rng.random() < 0.4 else 0.0,
        init=str(rng.choice(["identity", "xavier"])),
    )
    return method, support.replace(features=support.features * scale, views=support.views * view_scale), query * scale


@pytest.mark.slow
def test_the_shortcut_is_taken_only_where_it_equals_the_dense_path(float64, full_compilation):
    taken = live = 0
    for seed in range(400):
        method, support, query = random_trial(seed)
        shortcut = IFR(alpha=0.0, init=method.init).specialize(support)
        shortcut = shortcut.replace(learning_rate=method.learning_rate, weight_decay=method.weight_decay)
        dense = logits_of(method.replace(attention="dense"), support, query)
        is_live = not np.allclose(logits_of(shortcut, support, query), dense, rtol=0, atol=1e-4)
        if method.specialize(support).path == "shortcut":
            assert not is_live, f"trial {seed}"
            np.testing.assert_allclose(logits_of(method, support, query), dense, rtol=0, atol=1e-4)
            taken += 1
        live += is_live
    assert taken > 100
    assert live > 40


@pytest.mark.parametrize("learning_rate", [0.1, 1.0])
@pytest.mark.parametrize("seed", range(5))
def test_at_the_published_settings_the_paths_agree_in_float32(seed, learning_rate):
    method = IFR(learning_rate=learning_rate)
    support, query = random_episode(seed, shots=(1, 9, 4, 6), channels=64)
    assert method.specialize(support).path == "shortcut"
    dense = logits_of(method.replace(attention="dense"), support, query)
    np.testing.assert_allclose(logits_of(method, support, query), dense, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"alpha": 0.5, "init_scale": 1.0},
        {"init_scale": 1.0},
        {"batch_norm": False},
        {"fusion": "sum"},
        {"fusion": "average"},
        {"fusion": "max"},
        {"attention": "dense"},
        {"weight_decay": 30.0},
    ],
    ids=str,
)
def test_these_settings_are_dense(options):
    assert IFR(**options).specialize(random_episode()[0]).path == "dense"


def test_large_features_are_dense_and_large_padding_is_not():
    support, _ = random_episode()
    assert IFR().specialize(support.replace(features=1e3 * support.features)).path == "dense"
    support.features[0], support.views[:, 0] = np.nan, 1e30
    assert IFR().specialize(support.replace(mask=np.arange(6) > 0)).path == "shortcut"


def test_the_shortcut_needs_no_views_unless_traced():
    support, query = random_episode()
    bare = support.replace(views=None)
    expected = logits_of(IFR(), support, query)
    np.testing.assert_array_equal(logits_of(IFR(), bare, query), expected)
    np.testing.assert_allclose(jax.jit(logits_of)(IFR().specialize(bare), bare, query), expected, atol=1e-5)
    with pytest.raises(ValueError, match="specialize"):
        jax.jit(logits_of)(IFR(), bare, query)


def test_statistics_survive_a_large_offset_in_float32():
    support, query = random_episode()
    method = IFR(num_steps=0).specialize(support)
    shifted = logits_of(method, support.replace(features=support.features + 1000), query + 1000)
    np.testing.assert_allclose(shifted, logits_of(method, support, query), atol=0.5)
