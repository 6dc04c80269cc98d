"""The meta-learned methods against their peers, and what any method that holds arrays can rely on."""

import json
import pickle
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.traverse_util import unflatten_dict

from ifr_jax import Classifier, Support, episode_loss, methods
from ifr_jax.core.tuning import with_weights
from ifr_jax.methods import ANIL, FEAT, FRN, MAML, NCC, R2D2, Matching, ProtoNet
from ifr_jax.methods.registry import describe_method, pack_method, restore_method
from tests.drawings import bar
from tests.samples import REFERENCE, TwoLayers, logits_of, random_episode

RECORDED = unflatten_dict(dict(np.load(REFERENCE / "meta_learning.npz")), sep=":")
SUPPORT = Support(RECORDED["support"], RECORDED["labels"], num_classes=3)
PEERS = {
    "protonet": ProtoNet(),
    "matching": Matching(),
    "r2d2": R2D2(ridge=0.5, scale=3.0),
    "frn": FRN(ridge=0.5, gain=1.5, scale=4.0),
    "feat": FEAT(scale=0.5, **RECORDED["feat"]),
}
MAMLS = {
    "maml": {},
    "maml_first_order": {"first_order": True},
    "meta_sgd": {"learns_rates": True, "rates": RECORDED["rates"]},
}
KEY = jax.random.key(0)
TWO = ([bar("flat"), bar("upright", 7)], ["a", "b"])


def assert_as_recorded(name, logits):
    np.testing.assert_allclose(jax.nn.log_softmax(logits), jax.nn.log_softmax(RECORDED["logits"][name]), atol=1e-9)


def query_loss(method):
    loss = episode_loss(method, None, SUPPORT, RECORDED["query"], RECORDED["query_labels"])
    return loss, logits_of(method, SUPPORT, RECORDED["query"])


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", PEERS)
def test_a_method_gives_its_peers_probabilities(name):
    assert_as_recorded(name, logits_of(PEERS[name], SUPPORT, RECORDED["query"]))


@pytest.mark.usefixtures("float64")
def test_anil_gives_its_peers_probabilities_and_meta_gradients():
    gradient, logits = jax.jit(jax.grad(query_loss, has_aux=True))(ANIL(0.5, 3, rank=4, **RECORDED["anil"]))
    assert_as_recorded("anil", logits)
    found = {"head": gradient.head, "projection": gradient.projection}
    chex.assert_trees_all_close(found, RECORDED["gradient"]["anil"], atol=1e-9)


@pytest.mark.slow
@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("name", MAMLS)
def test_maml_gives_its_peers_probabilities_and_meta_gradients(name):
    network, method = TwoLayers(), MAML(0.5, 3, head=RECORDED["maml"]["head"], **MAMLS[name])

    def loss(method, weights):
        return query_loss(method.for_backbone(with_weights(network, weights)))

    (by_method, by_weights), logits = jax.jit(jax.grad(loss, (0, 1), True))(method, RECORDED["maml"]["backbone"])
    assert_as_recorded(name, logits)
    found = {"backbone": by_weights, "head": by_method.head} | ({"rates": by_method.rates} if method.rates else {})
    chex.assert_trees_all_close(found, RECORDED["gradient"][name], atol=1e-9)


@pytest.mark.parametrize("method", [FEAT(), ANIL(), MAML(), ProtoNet(rank=2), Matching(rank=2)], ids=repr)
def test_a_method_that_has_not_been_trained_says_how_to_train_it(method, run, vit):
    for use in (lambda: method.fit(SUPPORT), lambda: run({"m": method}), lambda: Classifier(method, vit).fit(*TWO)):
        with pytest.raises(ValueError, match=r"has not learned its \w+; train it with `ifr train --config="):
            use()


@pytest.mark.parametrize("method", [FEAT(), ANIL(), ProtoNet(rank=2)], ids=repr)
def test_features_of_another_width_are_refused(method):
    with pytest.raises(ValueError, match="trained on features of 5 channels, and these have 6"):
        method.initialised(KEY, 5, 3).fit(SUPPORT)


def test_rates_for_another_network_are_refused(vit):
    with pytest.raises(ValueError, match="for another network"):
        MAML(**MAMLS["meta_sgd"]).for_backbone(vit)


def test_arrays_that_are_set_stay_when_the_rest_are_initialised():
    method = ANIL(rank=4, head=RECORDED["anil"]["head"]).initialised(KEY, 6, 3)
    assert method.head is RECORDED["anil"]["head"] and method.projection["kernel"].shape == (6, 4)


class Weighted(NCC):
    gains: jax.Array | None = None

    def _predict(self, learned, features):
        return super()._predict(learned, features * self.gains)


class WeightedOtherwise(Weighted):
    gains: jax.Array = methods.weights()


def gains(size, first=-2.0):
    return np.float32([first, *np.random.default_rng(0).normal(size=size - 1)])


def test_arrays_may_be_negative_but_must_be_finite():
    support, query = random_episode()
    assert np.isfinite(logits_of(Weighted(gains(6)), support, query.mean(axis=(1, 2)))).all()
    with pytest.raises(ValueError, match="gains holds numbers that are not finite"):
        Weighted(gains(6, np.nan)).fit(support)


@pytest.mark.parametrize("cls", [Weighted, WeightedOtherwise])
def test_one_changed_number_is_another_run(cls, run, tmp_path):
    first = run({"mine": cls(gains(12))}, workdir=tmp_path / "out")
    assert run({"mine": cls(jnp.array(gains(12)))}, workdir=tmp_path / "out").episodes == first.episodes
    stored = json.loads((tmp_path / "out/summary.json").read_text())["config"]["methods"]["mine"]["gains"]
    assert stored.keys() == {"sha256", "shapes"} and stored["shapes"] == {"gains": [12]}
    with pytest.raises(ValueError, match="different methods"):
        run({"mine": cls(gains(12, -2.001))}, workdir=tmp_path / "out")


@pytest.mark.parametrize("cls", [Weighted, WeightedOtherwise])
def test_methods_that_differ_only_in_their_arrays_each_run(cls, run):
    ones = np.ones(12, np.float32)
    accuracy = run({"ncc": NCC(), "same": cls(ones), "opposite": cls(-ones)}).summary["average"]["accuracy"]
    assert accuracy["ncc"] == accuracy["same"] != accuracy["opposite"]


@pytest.mark.parametrize("cls", [Weighted, WeightedOtherwise])
def test_a_classifier_is_saved_with_its_methods_arrays(cls, vit, tmp_path):
    methods.register("mine")(cls)
    fitted = Classifier(cls(gains(vit.pooled_width())), vit).fit(*TWO)
    fitted.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(TWO[0]), fitted.predict_proba(TWO[0]))
    assert describe_method(loaded.method) == describe_method(fitted.method)


def test_a_module_of_a_methods_own_is_in_its_identity_and_is_not_dropped_in_saving(vit, tmp_path):
    @methods.register("mine")
    class Mine(NCC):
        layer: object = methods.weights()

    first, second = (Mine(nnx.Linear(2, 2, rngs=nnx.Rngs(seed))) for seed in range(2))
    assert describe_method(first) != describe_method(second)
    with pytest.raises(ValueError, match=r"Field layer of Mine cannot be saved; .* a dictionary of arrays"):
        Classifier(first, vit).fit(*TWO).save(tmp_path / "model")


def test_nested_arrays_come_back():
    chex.assert_trees_all_equal(restore_method(*pack_method(PEERS["feat"])), PEERS["feat"])


@pytest.mark.slow
def test_a_learned_classifier_gives_the_same_answers_in_a_new_process(vit, bars, tmp_path):
    fitted = Classifier(FEAT(rank=4).initialised(KEY, vit.pooled_width(), 2), vit).fit(bars)
    fitted.save(tmp_path / "model")
    expected = fitted.predict_proba(bars)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict_proba(bars), expected)
    program = "import sys, ifr_jax; print(ifr_jax.Classifier.load(sys.argv[1]).predict_proba(sys.argv[2]).tolist())"
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path / "model", bars])
    np.testing.assert_array_equal(json.loads(printed), expected)
