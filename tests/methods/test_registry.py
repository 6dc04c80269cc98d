"""Registering, describing and restoring a user's own methods and networks."""

import dataclasses
import json
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, struct

from ifr_jax import Classifier, Preprocessing, Support, backbones, methods
from ifr_jax.backbones.contract import wrap
from ifr_jax.backbones.models.vit import ViT
from ifr_jax.backbones.saving import program_hash
from ifr_jax.cli.config import load_config
from ifr_jax.cli.evaluate import evaluation_arguments
from ifr_jax.cli.main import main
from ifr_jax.methods import NCC, Method, Needs, Readout, Representation, static
from ifr_jax.storage.formats import describe, restore
from tests.drawings import bar
from tests.samples import OneLayer

TWO = ([bar("flat"), bar("upright", 7)], ["a", "b"])


class Plain(nnx.Module):
    def __init__(self, gain=1.0, seed=0):
        self.preprocessing, self.gain = Preprocessing(16), gain
        self.conv = nnx.Conv(3, 4, (8, 8), 8, rngs=nnx.Rngs(seed))
        self.dropout = nnx.Dropout(0.5, deterministic=True, rngs=nnx.Rngs(0))

    def __call__(self, images):
        return self.dropout(jnp.tanh(self.gain * self.conv(images)))


def test_a_plain_module_is_saved_once_it_is_registered(tmp_path):
    fitted = Classifier("ncc", Plain(seed=3)).fit(*TWO)
    with pytest.raises(ValueError, match=r"not a Plain; add ifr_jax.backbones.register_network"):
        fitted.save(tmp_path / "model")
    backbones.register_network()(Plain)
    fitted.save(tmp_path / "model")
    np.testing.assert_array_equal(
        Classifier.load(tmp_path / "model").predict_proba(TWO[0]), fitted.predict_proba(TWO[0])
    )
    with pytest.raises(ValueError, match="would load as another network"):
        Classifier("ncc", Plain(gain=2.0)).fit(*TWO).save(tmp_path / "other")
    assert not (tmp_path / "other").exists()


def test_a_method_that_cannot_come_back_is_not_saved(vit, tmp_path):
    class Mine(NCC):
        activation: object = static(None)

    with pytest.raises(ValueError, match=r"not a Mine; add ifr_jax.methods.register"):
        Classifier(Mine(), vit).fit(*TWO).save(tmp_path / "model")
    methods.register("mine")(Mine)
    with pytest.raises(ValueError, match="Field activation of Mine cannot be saved"):
        Classifier(Mine(activation=abs), vit).fit(*TWO).save(tmp_path / "model")
    with pytest.raises(ValueError, match="Field activation of Mine cannot be saved"):
        Classifier(Mine(activation=Pair(1, 2)), vit).fit(*TWO).save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


class Pair(NamedTuple):
    first: int
    second: int


def test_a_method_with_a_random_key_and_a_setting_from_the_backbone_loads_as_it_was_saved(vit, tmp_path):
    @methods.register("mine")
    class Mine(NCC):
        gain: float = 1.0
        form: Representation = static(Representation.MOMENTS)

        def for_backbone(self, backbone):
            return self.replace(gain=self.gain / backbone.pooled_width())

        def _fit(self, support, key):
            return super()._fit(support, key), key

        def _predict(self, learned, features):
            prototypes, key = learned
            return self.gain * super()._predict(prototypes, features) + jax.random.uniform(key, (2,))

    fitted = Classifier("mine", vit, seed=5).fit(*TWO)
    fitted.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    assert loaded.model_.method == fitted.model_.method
    np.testing.assert_array_equal(loaded.predict_proba(TWO[0]), fitted.predict_proba(TWO[0]))


@pytest.mark.parametrize("is_evaluating", [True, False])
def test_a_method_may_hold_a_backbone_with_dropout(run, caplog, is_evaluating):
    class Embedding(NCC):
        backbone: object = methods.weights()
        needs = methods.Needs(Representation.IMAGES)

        def for_backbone(self, backbone):
            return self.replace(backbone=backbone)

        def _fit(self, support, key):
            return super()._fit(support.replace(features=self.backbone.outputs(support.features).pooled), key)

        def _predict(self, learned, features):
            return super()._predict(learned, self.backbone.outputs(features).pooled)

    network = Plain()
    network.dropout.deterministic = is_evaluating
    expected = [episode.accuracy for episode in run(backbone=Plain()).episodes]
    for method in (NCC(), Embedding()):
        assert [episode.accuracy for episode in run({"mine": method}, backbone=network).episodes] == expected
    assert network.dropout.deterministic == is_evaluating == ("in training mode" not in caplog.text)


def test_a_field_may_default_to_none(run, vit, tmp_path):
    @methods.register("mine")
    class Mine(NCC):
        gain: float | None = None
        rank: None | int = static(None, maximum=9)  # noqa: RUF036
        count: int = static(None)
        kind: str | None = static(None, choices=("a", "b"))
        form: Representation | None = static(None)

        def _predict(self, learned, features):
            return super()._predict(learned, features) * (1 if self.gain is None else self.gain)

    def configured(*flags):
        settings = load_config("default", ["--config.methods=mine", *(f"--config.mine.{flag}" for flag in flags)])
        return evaluation_arguments(settings[""])["methods"]["mine"]

    assert configured() == Mine()
    assert configured("gain=0.5", "rank=3", "count=2", "kind=b") == Mine(0.5, 3, 2, "b")
    for flag, message in (("gain=-1", "at least 0"), ("rank=10", "from 0 to 9"), ("kind=c", "Choose from: a, b")):
        with pytest.raises(ValueError, match=message):
            configured(flag)
    for method in (Mine(), Mine(form=Representation.MAPS)):
        assert restore(Mine, describe(method)) == method
    for _ in range(2):
        assert run({"ncc": Mine()}, workdir=tmp_path / "out").episodes == run().episodes
    Classifier("mine", vit).fit(*TWO).save(tmp_path / "model")
    assert Classifier.load(tmp_path / "model").predict(TWO[0]).tolist() == TWO[1]


def test_indices_among_a_methods_weights_stay_integers():
    class Reordered(NCC):
        order: jax.Array = methods.weights()

        def _predict(self, learned, features):
            return super()._predict(learned, features)[:, self.order]

    method, support = Reordered(jnp.array([1, 0])), Support(jnp.eye(2), [0, 1], 2)
    assert method.predict(method.fit(support), jnp.eye(2)).argmax(axis=1).tolist() == [1, 0]


def test_the_built_in_readouts_are_an_enumeration():
    assert describe(list(Representation)) == [1, 2, 3, 4, 5]
    assert Representation(3) is Representation["MAPS"]
    for method, expected in ((NCC(), Representation.POOLED), (methods.Pyramid(), Representation.STAGES)):
        assert pickle.loads(pickle.dumps(method.needs)).representation in {expected}
        assert pickle.loads(pickle.dumps(expected)) is expected


def test_programs_that_read_different_inputs_of_one_shape_differ():
    inputs = jnp.zeros(3), jnp.zeros(3)
    assert program_hash(lambda first, second: 2 * first, *inputs) != program_hash(lambda _, second: 2 * second, *inputs)


def test_a_wrapped_module_returns_its_own_vectors():
    class Vectors(OneLayer):
        def __call__(self, images):
            return super().__call__(images).mean(axis=(1, 2))

    assert wrap(Vectors())(jnp.zeros((2, 16, 16, 3))).ndim == 2


class Unfinished(Method):
    rate: float = 1.0


class Required(NCC):
    rate: float


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: methods.register("ncc")(Required), "name 'ncc' is taken by ifr_jax.methods.ncc.NCC"),
        (lambda: methods.register("a.b"), "letters, digits and _"),
        (lambda: methods.register(Required), r"@register\('mine'\)"),
        (lambda: methods.register("mine")(dict), "Only a subclass of Method"),
        (lambda: methods.register("mine")(Unfinished), "give it _fit, _predict"),
        (lambda: methods.register("mine")(Required), "a default for each field"),
        (lambda: backbones.register_network(Plain), r"@register_network\(\)"),
        (lambda: backbones.register_network()(ViT), "needs an Architecture"),
        (lambda: backbones.register_network()(type("ViT", (Plain,), {})), "name 'ViT' is taken"),
    ],
)
def test_a_mistake_in_registering_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_definition_that_runs_again_replaces_itself():
    for default in (1.0, 2.0):

        @methods.register("mine")
        class Mine(NCC):
            rate: float = default

    assert evaluation_arguments(load_config("default", ["--config.methods=mine"])[""])["methods"]["mine"].rate == 2


def test_config_values_take_the_types_of_the_annotations():
    @methods.register("mine")
    class Mine(NCC):
        rate: float = 1
        rank: int | None = struct.field(pytree_node=False, default=None)
        sizes: tuple[int, ...] = static(())
        activation: object = static(abs)

    def configured(*flags):
        settings = load_config("default", ["--config.methods=mine", *(f"--config.mine.{flag}" for flag in flags)])
        return evaluation_arguments(settings[""])["methods"]["mine"]

    assert configured() == Mine()
    assert configured("rate=0.5", "rank=3", "sizes=1,2") == Mine(0.5, 3, (1, 2))
    for flag, message in (
        ("rank=x", "a whole number"),
        ("sizes=-1", "at least 0"),
        ("activation=f", "in a config file"),
    ):
        with pytest.raises(ValueError, match=message):
            configured(flag)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [("mine.txt", "", "a file NAME.py"), ("mine.py", "1 / 0", "ZeroDivisionError"), ("json.py", "", "already called")],
)
def test_a_file_that_cannot_be_imported_is_named(name, text, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert main(["report", "results", f"--import={tmp_path / name}"]) == 2
    assert message in capsys.readouterr().err


def test_descriptions_restore_and_refuse_a_field_from_the_future():
    for value in (methods.IFR(alpha=0.5, augmentations=("flip",)), backbones.Facts(Preprocessing(32), licence="MIT")):
        assert restore(type(value), describe(value)) == value
    assert restore(backbones.Facts, {"preprocessing": {}}).pooling == "embedding"
    with pytest.raises(ValueError, match="URL has no setting 'momentum'"):
        restore(methods.URL, {"momentum": 0.9})


def test_a_users_method_resumes_after_it_is_registered_and_gains_a_field(run, tmp_path):
    def define(**fields):
        return type(NCC)("Mine", (NCC,), {"__annotations__": dict.fromkeys(fields, int), **fields})

    before = run({"mine": define()()}, workdir=tmp_path / "out")
    improved = methods.register("mine")(define(rounds=static(0)))
    for _ in range(2):
        after = run("mine", workdir=tmp_path / "out")
        assert after.episodes == before.episodes
        assert after.summary["config"]["methods"] == {"mine": {"method": "mine", "revision": 1, "rounds": 0}}
    with pytest.raises(ValueError, match="different methods"):
        run({"mine": improved(rounds=3)}, workdir=tmp_path / "out")


def test_a_workdir_knows_the_architecture_as_well_as_the_weights(run, vit, tmp_path):
    run(backbone=vit, workdir=tmp_path / "out")
    other = nnx.clone(vit)
    other.architecture = dataclasses.replace(vit.architecture, grid_offset=0.0)
    with pytest.raises(ValueError, match="different architecture"):
        run(backbone=other, workdir=tmp_path / "out")
    assert json.loads((tmp_path / "out/summary.json").read_text())["network"]["module"] == "ViT"


def reading(readout):
    class Reader(NCC):
        needs = property(lambda self: Needs(readout()))

    return {"reader": Reader()}


def test_a_readout_is_cached_by_its_name_version_and_program(run, embedded):
    def passes(*arguments):
        embedded.clear()
        readout = Readout(*arguments)
        run(reading(lambda: readout), num_episodes=1)
        return embedded.total()

    assert passes("corner", lambda outputs: outputs.maps[:, 0, 0]) == 18
    assert passes("corner", lambda outputs: outputs.maps[:, 0, 0]) == 0
    assert passes("corner", lambda outputs: outputs.maps[:, 0, 0], 2) == 18
    assert passes("corner", lambda outputs: outputs.maps[:, 1, 1]) == 18


def test_a_readout_that_cannot_be_cached_is_refused(run):
    total = Readout("total", lambda outputs: outputs.maps.sum())
    with pytest.raises(ValueError, match="Readout 'total' must give floating-point arrays with a row for each image"):
        run(reading(lambda: total))
    with pytest.raises(ValueError, match="define it once"):
        run(reading(lambda: Readout("new", lambda outputs: outputs.pooled)))


def test_a_method_finds_a_plain_modules_own_attributes(run):
    class Scaled(NCC):
        gain: float = 0.0

        def for_backbone(self, backbone):
            return self.replace(gain=backbone.network.gain)

    module = OneLayer()
    module.gain = 3.0
    assert run({"x": Scaled()}, backbone=module).summary["config"]["methods"]["x"]["gain"] == 3
