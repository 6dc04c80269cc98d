"""What TSA needs beyond the contract: a backbone, images, and bounded memory."""

import jax
import numpy as np
import pytest

from ifr_jax import Support, load_backbone
from ifr_jax.methods import NCC, TSA
from tests.drawings import narrow_resnet
from tests.samples import TwoLayers, logits_of, random_episode, untraced


def test_blocks_give_what_one_batch_gives(change_policy):
    method = TSA(num_steps=3).for_backbone(TwoLayers())
    expected = logits_of(method, *random_episode())
    change_policy(kept_activations=4 * 2 * 3 * 6)
    np.testing.assert_allclose(logits_of(untraced(method), *random_episode()), expected, atol=1e-4)


@pytest.mark.slow
def test_500_images_need_under_two_gigabytes(url_weights):
    # A whole number of blocks compiles in half the time.
    support = Support(jax.ShapeDtypeStruct((528, 84, 84, 3), "float32"), np.arange(528) % 50, 50)
    compiled = jax.jit(TSA.fit).lower(TSA().for_backbone(load_backbone(url_weights)), support).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2e9


def test_hyperparameters_can_be_differentiated_without_the_weights():
    backbone = TwoLayers()
    gradient = jax.grad(lambda m: logits_of(m.for_backbone(backbone), *random_episode())[0, 0])(TSA(num_steps=2))
    assert [leaf != 0 for leaf in jax.tree.leaves(gradient)] == [True, True]


@pytest.mark.slow
def test_the_evaluator_gives_it_images(run):
    evaluation = run({"ncc": NCC(), "tsa": TSA(num_steps=0)}, backbone=narrow_resnet(16), num_episodes=2)
    rows = {name: [e.accuracy for e in evaluation.episodes if e.method == name] for name in ("ncc", "tsa")}
    assert rows["tsa"] == rows["ncc"]
    assert "backbone" not in evaluation.summary["config"]["methods"]["tsa"]


def test_it_says_what_it_lacks(run):
    with pytest.raises(ValueError, match="for_backbone"):
        TSA().fit(random_episode()[0])
    with pytest.raises(ValueError, match="3 x 3 convolutions, and this backbone has none"):
        run("tsa")
