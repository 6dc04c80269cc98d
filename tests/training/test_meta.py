"""Meta-training a method's arrays, on files of features and through the backbone."""

import json
import shutil

import chex
import jax
import numpy as np
import pytest

from ifr_jax import Classifier, Support, episode_loss, evaluate, load_backbone, methods
from ifr_jax.backbones.checkpoints import to_tensors
from ifr_jax.cli.main import main
from ifr_jax.training import loop
from ifr_jax.training.checkpoints import read_snapshot
from tests.samples import random_episode, write_classes
from tests.training.test_loop import command, scalars

SMALL = {"datasets": "train.npz", "validation_datasets": "valid.npz", "validation_protocol": "3way1shot"}
SMALL |= {
    "validation_episodes": 20,
    "num_steps": 60,
    "checkpoint_every": 30,
    "meta.ways": 3,
    "meta.learning_rate": 0.03,
}
SMALL |= {"meta.batch_size": 8, "feat.rank": 4}
ON_IMAGES = {"datasets": "a", "meta__ways": 2, "meta__shots": 1, "meta__queries": 2, "num_steps": 4}
ON_IMAGES |= {"meta__batch_size": jax.device_count()}
CONV4 = {"architecture": "conv4", "conv4__widths": "4,4,4,4", "image_size": 16}


def on_features(workdir, **keys):
    flags = (f"--config.{key.replace('__', '.')}={value}" for key, value in (SMALL | keys).items())
    return main(["train", "--config=meta_features", f"--workdir={workdir}", *flags])


def write_features(path, seed, shape=(8,)):
    """The first 4 channels tell the class, and the others are loud noise."""
    rng, labels = np.random.default_rng(seed), np.arange(12).repeat(8)
    features = 3 * rng.normal(size=(len(labels), *shape))
    features[..., :4] = 0.1 * features[..., :4] + rng.normal(size=(12, *[1] * (len(shape) - 1), 4))[labels]
    order = rng.permutation(len(labels))
    np.savez(path, features=features[order].astype(np.float32), labels=labels[order])


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("meta")
    for seed, name in enumerate(("train", "valid", "test")):
        write_features(home / f"{name}.npz", seed)
    write_features(home / "maps.npz", 0, (2, 2, 6))
    write_classes(home / "a", dict.fromkeys("uvwx", 6))
    return home


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.fixture(scope="module")
def trained(home):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setenv("IFR_JAX_CACHE", "cache")
        assert on_features("runs/feat") == 0
    return "runs/feat"


def test_a_method_learns_from_features_and_is_named_by_its_folder(trained, home):
    options = {"protocol": "3way1shot", "num_episodes": 20}
    accuracy = evaluate("test.npz", ["ncc", trained], **options).summary["average"]["accuracy"]
    assert accuracy[trained]["mean"] > accuracy["ncc"]["mean"] + 0.15

    common = ["evaluate", "--config.datasets=valid.npz", *(f"--config.{k}={v}" for k, v in options.items())]
    for name, flags in {
        "feat": [f"--config={trained}/evaluate.json"],
        trained: [f"--config.methods={trained}"],
        "mine": ["--config.methods=mine", f"--config.variants.mine.method={trained}"],
    }.items():
        assert main([*common, *flags, f"--workdir=results/{name}"]) == 0
        found = json.loads((home / "results" / name / "summary.json").read_text())["average"]["accuracy"][name]["mean"]
        assert found == pytest.approx(max(scalars(home / trained)["validation_accuracy"].values()))


@pytest.mark.slow
def test_a_classifier_outlives_the_run_of_its_method(trained, bars, vit, tmp_path):
    assert vit.pooled_width() != 8
    with pytest.raises(ValueError, match="trained on features of 8 channels"):
        Classifier(trained, vit).fit(bars)
    write_features(tmp_path / "wide.npz", 0, (vit.pooled_width(),))
    assert on_features(tmp_path / "run", datasets=tmp_path / "wide.npz", validation_datasets="", num_steps=2) == 0
    fitted = Classifier(str(tmp_path / "run"), vit).fit(bars)
    fitted.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "run")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(bars), fitted.predict_proba(bars))
    more = write_classes(tmp_path / "more", {"other": 2})
    assert main(["add", str(tmp_path / "model"), str(more)]) == 0


@pytest.mark.slow
def test_a_stopped_run_ends_as_an_unbroken_one_and_a_random_start_is_not_used(trained, home, monkeypatch):
    def stopped_at(step):
        def add(self, number, metrics):
            if number == step:
                raise loop.DivergenceError("Stopped.")

        with monkeypatch.context() as patch:
            patch.setattr(loop.Monitor, "add", add)
            assert on_features("stopped") == 2

    stopped_at(5)
    with pytest.raises(ValueError, match="has beaten its random start"):
        methods.load("stopped")
    stopped_at(40)
    assert read_snapshot(home / "stopped").position.step == 30
    assert on_features("stopped") == 0
    chex.assert_trees_all_equal(*(read_snapshot(home / name).arrays for name in ("stopped", trained)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["protonet", "matching", "r2d2", "anil", "frn", "pyramid"])
def test_any_method_learns_on_maps(name):
    keys = {"meta__learn": "ridge", "meta__shots": 2} if name == "pyramid" else {}
    assert on_features(name, datasets="maps.npz", validation_datasets="", num_steps=2, meta__method=name, **keys) == 0
    method, start = methods.load(f"./{name}"), methods.registry.METHODS[name]()
    field = keys.get("meta__learn") or method.learned_fields[0]
    assert getattr(method, field) != pytest.approx(1 / 64 if name == "protonet" else getattr(start, field), rel=1e-3)


@pytest.mark.slow
def test_a_frozen_backbone_embeds_each_image_once(embedded):
    keys = ON_IMAGES | {"validation_datasets": "a", "validation_protocol": "2way1shot", "validation_episodes": 2}
    assert main(command("frozen", "meta_features", backbone="", feat__rank=4, **keys)) == 0
    assert len(embedded) == embedded.total() == 24
    assert load_backbone("frozen").pooled_width() == 8


@pytest.mark.slow
@pytest.mark.parametrize("name", ["protonet", "maml"])
def test_a_grey_network_trains_from_random_weights(name, home):
    keys = ON_IMAGES | CONV4 | {"maml__learns_rates": True}
    assert main(command(f"runs/{name}", f"train_{name}", **keys)) == 0
    tensors = to_tensors(load_backbone(f"runs/{name}"))
    assert tensors["blocks.0.conv1.weight"].shape[1] == 1 and tensors["blocks.0.bn1.bias"].any()
    assert tensors["blocks.0.bn1.running_mean"].any() == (name == "protonet")
    if name == "maml":
        method = methods.load("runs/maml")
        assert method.head["kernel"].any() and (method.rates["backbone"]["blocks.0.conv1.kernel"] != 1).any()
    flags = ["--config.datasets=a", "--config.protocol=3way1shot", "--config.num_episodes=2"]
    assert main(["evaluate", f"--config=runs/{name}/evaluate.json", *flags, f"--workdir=results/{name}"]) == 0


@pytest.mark.parametrize(
    ("folder", "keys", "message"),
    [
        ("runs/feat", {"datasets": "test.npz"}, "different datasets"),
        ("runs/feat", {"feat__rank": 3}, "different method"),
        ("new", {"datasets": "train.npz,a"}, "a holds images, and another dataset holds features"),
        ("new", {"datasets": "train.npz,maps.npz"}, "embed them with one backbone"),
        ("new", {"validation_datasets": "a"}, "must be files of features too"),
        ("new", {"meta__train_backbone": True}, "cannot train a backbone"),
        ("new", {"backbone": "best"}, "backbone cannot apply"),
        ("new", {"meta__method": "maml"}, "needs the images"),
        ("new", {"meta__method": "frn"}, "its readout is MAPS"),
        ("new", {"meta__method": "ncc"}, "nothing to train"),
        ("new", {"meta__method": "runs/gone"}, "holds no trained method"),
        ("new", {"meta__learn": "scale"}, "has not learned its attention or projection"),
        ("new", {"meta__batch_statistics": True}, "batch_statistics needs train_backbone"),
    ],
)
def test_a_mistake_is_named(trained, folder, keys, message, capsys):
    assert on_features(folder, **keys) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_the_loss_of_features_ignores_padded_queries():
    support, query = random_episode()
    support, method = Support(support.features, support.labels, 3), methods.NCC()
    logits = jax.nn.log_softmax(method.predict(method.fit(support), query))
    query[3] = np.nan
    loss = episode_loss(method, None, support, query, np.array([2, 0, 1, -1]))
    assert float(loss) == pytest.approx(-np.asarray(logits)[[0, 1, 2], [2, 0, 1]].mean(), rel=1e-5)
    with pytest.raises(ValueError, match="4 queries and 2 query_labels"):
        episode_loss(method, None, support, query, np.array([2, 0]))
