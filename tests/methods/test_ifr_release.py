"""The released IFR's attention: its expansion, the bound on that, and the choice between the two forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from ifr_jax import Support
from ifr_jax.core.attention import for_whole_batch
from ifr_jax.methods import IFRRelease
from ifr_jax.methods import ifr_release as attention
from ifr_jax.methods.ifr_release import auto_attention, dense_attention, expansion_error, linear_attention
from tests.samples import logits_of, random_episode, untraced

NUM_ROWS = 6
FAINT, STRONG = 1e-5, 1.0  # Sizes of queries and keys, on each side of the bound in float32 and in float64.
FADING = IFRRelease(init_scale=2e-4, learning_rate=1.0, weight_decay=0.3, num_steps=6)  # Across the bound in float64.


def rows(scale, seed=0):
    """Returns queries, keys and values, with rows of very unequal lengths."""
    rng = np.random.default_rng(seed)
    shapes = (3, NUM_ROWS, 4), (12, 4), (12, 4)
    queries, keys, values = (rng.normal(1, size=shape) * rng.lognormal(size=(*shape[:-1], 1)) for shape in shapes)
    return jnp.asarray(scale * queries), jnp.asarray(scale * keys), jnp.asarray(values)


@pytest.fixture
def branches(monkeypatch):
    """Returns a function that lists the branches which programs traced from now on have run since its last call."""
    taken = []

    def watched(name, attend):
        def run(*inputs):
            jax.debug.callback(lambda: taken.append(name))
            return attend(*inputs)

        return run

    def since_last_call():
        jax.effects_barrier()
        names, taken[:] = list(taken), []
        return names

    monkeypatch.setattr(attention, "linear_attention", watched("linear", linear_attention))
    monkeypatch.setattr(attention, "dense_attention", watched("dense", dense_attention))
    return since_last_call


@pytest.mark.parametrize("scale", [1e-3, 1e-2, 1e-1])
def test_the_bound_holds_and_is_not_idle(scale, float64):
    @jax.jit
    def error_over_bound(queries, keys, values):
        errors = linear_attention(queries, keys, values) - dense_attention(queries, keys, values)
        size = jnp.linalg.norm(values, axis=-1).sum() / NUM_ROWS
        return jnp.linalg.norm(errors, axis=-1).mean(axis=1).max() / size / expansion_error(queries, keys, values)

    assert 0.1 < max(error_over_bound(*rows(scale, seed)) for seed in range(50)) < 1


def test_padding_changes_neither_the_bound_nor_the_expansion():
    inputs = rows(0.1)
    padded = [np.insert(x, [0, 2], 0, axis=0) for x in inputs]
    bound, expand = jax.jit(expansion_error), jax.jit(linear_attention)
    np.testing.assert_allclose(bound(*padded), bound(*inputs), rtol=1e-6)
    np.testing.assert_allclose(np.delete(expand(*padded), [0, 3], axis=0), expand(*inputs), atol=1e-5)


def test_auto_runs_one_branch_by_the_bound(branches):
    attend = jax.jit(lambda *inputs: auto_attention(*inputs))
    for scale, branch in ((FAINT, "linear"), (STRONG, "dense")):
        np.testing.assert_allclose(attend(*rows(scale)), dense_attention(*rows(scale)), rtol=1e-5, atol=1e-5)
        assert branches() == [branch]


def test_a_batch_runs_one_branch(branches):
    attend = jax.jit(jax.vmap(jax.grad(lambda *inputs: auto_attention(*inputs).var())))
    for scales, branch in (((FAINT, FAINT), "linear"), ((FAINT, STRONG), "dense")):
        attend(*map(jnp.stack, zip(*map(rows, scales), strict=True)))
        assert branches() == [branch]


def test_a_condition_is_reduced_over_nested_batches():
    reduce = jax.vmap(jax.vmap(for_whole_batch, out_axes=None), out_axes=None)
    assert reduce(jnp.ones((2, 3), bool))
    assert not reduce(jnp.ones((2, 3), bool).at[1, 2].set(False))


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1e-3, 1e-2])
def test_gradients_are_right_to_the_root_of_the_bound(scale, float64):
    inputs, direction = rows(scale), rows(1, seed=1)[0]
    found, expected = (jax.vjp(attend, *inputs)[1](direction) for attend in (linear_attention, dense_attention))
    for approximate, exact in zip(found, expected, strict=True):
        assert np.linalg.norm(approximate - exact) < 2 * np.sqrt(expansion_error(*inputs)) * np.linalg.norm(exact)


@pytest.mark.slow
def test_a_fit_that_changes_branch_has_the_dense_logits_and_gradients(branches, float64):
    support, query = random_episode()
    logits_of(untraced(FADING), support, query)
    taken = branches()
    assert (taken[0], taken[-1]) == ("dense", "linear")

    def objective(method, maps):
        logits = logits_of(method, support.replace(features=maps), query)
        return logits.var(), logits

    gradient = jax.jit(jax.grad(objective, argnums=(0, 1), has_aux=True))
    found, expected = (gradient(FADING.replace(attention=name), support.features) for name in ("auto", "dense"))
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], rtol=1e-6, atol=1e-8, equal_nan=False)


@pytest.mark.slow
def test_the_choice_adds_little_to_the_dense_memory():
    maps = jax.ShapeDtypeStruct((384, 6, 6, 512), np.float32)  # The most images whose attention weights are kept.
    support = Support(maps, np.arange(384) % 50, 50, jax.ShapeDtypeStruct((1, *maps.shape), np.float32))
    programs = (jax.jit(logits_of).lower(IFRRelease(attention=name), support, maps) for name in ("auto", "dense"))
    auto, dense = (program.compile().memory_analysis().temp_size_in_bytes for program in programs)
    assert auto < 1.1 * dense


@pytest.mark.slow
def test_results_record_the_choice(run):
    names = ("auto", "dense", "linear")
    summary = run({name: IFRRelease(num_steps=2, attention=name) for name in names}).summary
    assert [summary["results"]["shapes"]["accuracy"][name]["paths"] for name in names] == [{name: 4} for name in names]


def test_an_unknown_attention_is_refused():
    with pytest.raises(ValueError, match="auto, dense, linear"):
        IFRRelease(attention="none")
