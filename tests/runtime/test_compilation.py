"""A damaged compilation cache is no error, and random weights do not wait for the optimiser."""

import jax
import numpy as np
import pytest
from flax import nnx
from jax._src import compilation_cache, compiler

from ifr_jax.cli.config import load_config
from ifr_jax.cli.train import training_arguments
from ifr_jax.runtime.compilation import cache_programs, draw_weights


@pytest.fixture
def compiled(monkeypatch):
    """Lists the options of every program that is compiled, and not loaded."""
    options, original = [], compiler.backend_compile_and_load

    def noting(backend, module, devices, compile_options, *rest, **named):
        options.append(compile_options)
        return original(backend, module, devices, compile_options, *rest, **named)

    monkeypatch.setattr(compiler, "backend_compile_and_load", noting)
    return options


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """An empty compilation cache, set up as by a command."""
    shared = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    compilation_cache.reset_cache()
    cache_programs(str(tmp_path))
    yield tmp_path / "compiled"
    jax.config.update("jax_compilation_cache_dir", shared)
    compilation_cache.reset_cache()


def run_afresh():
    assert jax.jit(lambda x: 3 * x)(np.float32(2)).item() == 6


@pytest.mark.parametrize("share_left", [0, 0.5])
def test_an_entry_is_found_and_a_cut_one_is_compiled_again(share_left, folder, compiled):
    run_afresh()
    run_afresh()
    assert len(compiled) == 1
    (entry,) = folder.iterdir()
    entry.write_bytes(entry.read_bytes()[: int(share_left * entry.stat().st_size)])
    run_afresh()
    assert len(compiled) == 2


def test_a_random_start_is_one_unoptimised_program(folder, compiled, full_compilation):
    sizes = {"width": 4, "depth": 1, "num_heads": 1, "mlp_width": 4}
    flags = [
        "--config.datasets=none",
        "--config.architecture=vit",
        *(f"--config.vit.{k}={n}" for k, n in sizes.items()),
    ]
    backbone = training_arguments(load_config("train", flags, default="train")[""]).backbone
    (options,) = compiled
    assert ("xla_backend_optimization_level", 0) in options.env_option_overrides
    assert np.std(backbone.pos_embed[...]) == pytest.approx(0.02, rel=0.1)


def test_weights_that_are_tied_stay_so():
    first, second = draw_weights(lambda: nnx.List(2 * [nnx.Linear(1, 1, rngs=nnx.Rngs(0))]))
    assert first is second
