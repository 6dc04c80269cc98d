"""The benchmark of meta-training refuses to time two sides whose steps differ, so running it checks ours."""

import dataclasses

import jax
import pytest

pytest.importorskip("torch", reason="PyTorch is an optional extra")

from benchmarks.meta_training import OBJECTIVES, compare


@pytest.mark.slow
@pytest.mark.parametrize("name", OBJECTIVES)
def test_the_first_steps_have_pytorchs_losses(name):
    objective = dataclasses.replace(OBJECTIVES[name], ways=3)
    if objective.batch_size % jax.device_count():
        pytest.skip("The batch cannot be split over these devices")
    assert compare(name, objective, width=4, repeats=1).ours > 0
