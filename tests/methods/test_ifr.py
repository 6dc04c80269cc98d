"""IFR's ablations against a plain implementation, and its attention's blocks."""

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
