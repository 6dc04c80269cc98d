"""IFR's shortcut runs only where the attention changes nothing."""

import jax
import numpy as np
import pytest

from ifr_jax.methods import IFR
from tests.samples import logits_of, random_episode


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
