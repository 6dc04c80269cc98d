"""A saved classifier is whole, self-contained and careful with other folders."""

import os
import pickle
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest

from ifr_jax import Classifier
from ifr_jax.classifier import saving
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, IFRRelease
from ifr_jax.methods.registry import METHODS
from tests.drawings import bar, narrow_resnet, write_bars
from tests.samples import ROOT, OneLayer, as_if_trained, slow_except

QUERIES = [bar("flat"), bar("upright", 7)]
TWO = (QUERIES, ["a", "b"])
CASES = {name: name for name in METHODS} | {
    "dense": IFR(alpha=0.5, init_scale=1.0, num_steps=2, augmentations=("flip",)),
    "ifr_release": IFRRelease(num_steps=2, augmentations=("flip",)),
    **{name: METHODS[name](num_steps=1) for name in ("tsa", "copa_tsa", "dipa", "finetune")},
    **{tuned: METHODS["finetune"](1e-2, tuned, num_steps=1) for tuned in ("norms", "lora")},
}


# Before each change that a save makes to the disk, this copies the model as a kill would leave it. Last, it is killed.
WATCHED_SAVE = """
import itertools, os, signal, subprocess, sys
import ifr_jax

classifier, count = ifr_jax.Classifier.load("new"), itertools.count()

def watch(event, arguments):
    changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir") or event == "open" and arguments[1] == "w"
    if changes and kill and event == "os.rename":
        os.kill(os.getpid(), signal.SIGKILL)
    if changes:
        os.system(f"cp -r model states/{next(count)} 2>/dev/null")

kill = False
sys.addaudithook(watch)
classifier.save("model", overwrite=True)
kill = True
classifier.save("killed", overwrite=True)
"""
KILLED_ADD = """
import os, signal, sys
from ifr_jax.cli.main import main

def watch(event, arguments):
    if event == "os.rename" and os.path.basename(arguments[1]) == "CURRENT.ifr":
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main(["add", "model", "more"])
"""


@pytest.mark.parametrize(("name", "kept"), [("fast+owner/model", True), ("old/1", False), ("/home/me/model", False)])
@pytest.mark.usefixtures("beside_bars")
def test_a_private_classifier_keeps_its_backbones_name_unless_that_is_a_path(saved, name, kept):
    os.makedirs("old/1")
    Classifier.load(saved).set_params(backbone=name, image_size=32).save("model", private=True)
    loaded = Classifier.load("model")
    assert (loaded.backbone == name, loaded.image_size == 32) == (kept, kept)


@pytest.mark.usefixtures("pool")
def test_one_image_is_not_padded_and_loading_traces_no_fit(saved, monkeypatch):
    monkeypatch.setattr(saving, "_shapes_by_tracing", None)
    monkeypatch.setattr(Embedder, "batch_size", None)
    assert Classifier.load(saved).predict("pool/flat/0.png").tolist() == ["flat"]


@pytest.mark.parametrize("case", slow_except(CASES, "ncc", "pyramid"))
def test_every_method_is_the_same_after_saving(case, vit, tmp_path):
    backbone = narrow_resnet(16) if case.endswith("tsa") else vit
    method = CASES[case]
    if case in ("feat", "anil", "maml"):
        method = as_if_trained(METHODS[case](), backbone.pooled_width())
    fitted = Classifier(method, backbone).fit(*TWO)
    fitted.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.predict_proba(QUERIES), fitted.predict_proba(QUERIES), rtol=1e-4)
    assert jax.tree.all(jax.tree.map(np.array_equal, loaded.method, fitted.method))
    assert loaded.report_ == fitted.report_.without_paths()


@pytest.mark.slow
def test_a_save_killed_at_any_point_leaves_the_old_or_the_new(saved, vit, tmp_path):
    Classifier("ncc", vit).fit(*TWO).save(tmp_path / "new")
    for name in ("model", "killed"):
        shutil.copytree(saved, tmp_path / name)
    (tmp_path / "states").mkdir()
    done = subprocess.run(
        [sys.executable, "-c", WATCHED_SAVE], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == -signal.SIGKILL
    states = sorted((tmp_path / "states").iterdir(), key=lambda path: int(path.name))
    found = [Classifier.load(state).method for state in states]
    assert found == sorted(found, reverse=True) and found.count("pyramid") > 3 < found.count("ncc")

    assert Classifier.load(tmp_path / "killed").method == "pyramid"
    Classifier.load(tmp_path / "new").save(tmp_path / "killed", overwrite=True)
    assert len(os.listdir(tmp_path / "killed")) == len(os.listdir(tmp_path / "model")) == 2


@pytest.mark.parametrize("name", ["photo.jpg", "1/photo.jpg", ".hidden"])
def test_a_folder_that_is_not_a_classifier_is_left_alone(classifier, tmp_path, name):
    (file := tmp_path / "mine" / name).parent.mkdir(parents=True)
    file.write_text("precious")
    for target in (tmp_path / "mine", file):
        with pytest.raises(ValueError, match="exists and is not a classifier"):
            classifier.save(target)
    assert file.read_text() == "precious"


def test_a_users_files_and_backups_inside_a_classifier_survive_and_do_not_answer(saved, tmp_path):
    model = shutil.copytree(saved, tmp_path / "model")
    (member,) = model.glob("[0-9]*")
    for backup in ("20240101", "9" * 20):
        shutil.copytree(member, model / backup)
    (model / "0").mkdir()
    (model / "0/notes.txt").write_text("precious")
    Classifier.load(model).set_params(seed=7).save(model)
    assert Classifier.load(model).seed == 7 and not member.exists()
    assert [Classifier.load(model / backup).seed for backup in ("20240101", "9" * 20)] == [0, 0]
    assert (model / "0/notes.txt").read_text() == "precious"


@pytest.mark.parametrize("order", [("fresh", "deployed", "deployed"), ("deployed", "deployed", "fresh")])
def test_a_classifier_that_is_copied_over_another_answers(saved, tmp_path, order):
    for name in order:
        Classifier.load(saved).set_params(seed=int(name == "fresh")).save(tmp_path / name)
    shutil.copytree(tmp_path / "fresh", tmp_path / "deployed", dirs_exist_ok=True)
    assert Classifier.load(tmp_path / "deployed").seed == 1


def test_assigned_classes_are_kept(saved, tmp_path):
    loaded = Classifier.load(saved)
    loaded.classes_ = np.array(["wide", "tall"])
    loaded.save(tmp_path / "model")
    for again in (Classifier.load(tmp_path / "model"), pickle.loads(pickle.dumps(loaded))):
        assert again.predict(QUERIES).tolist() == ["wide", "tall"] and again.report_.recalls == {"wide": 1, "tall": 1}
    with pytest.raises(ValueError, match="read-only"):
        loaded.classes_[0] = "other"
    with pytest.raises(ValueError, match="2 different labels"):
        loaded.classes_ = ["same", "same"]


@pytest.mark.parametrize("name", ["Photos [2024]", "a\\b", os.fsdecode(b"caf\xe9")])
def test_any_folder_name_will_do(classifier, tmp_path, name):
    for _ in range(2):
        classifier.save(tmp_path / name / "model")
    assert Classifier.load(tmp_path / name / "model").predict(QUERIES).tolist() == ["flat", "upright"]
    assert os.listdir(tmp_path) == [name]


def test_damage_and_later_versions_are_named(saved, tmp_path):
    (metadata,) = shutil.copytree(saved, tmp_path / "later").glob("*/_CHECKPOINT_METADATA")
    metadata.write_text(metadata.read_text().replace('"version": 6', '"version": 7'))
    largest = max(shutil.copytree(saved, tmp_path / "cut").rglob("d/*"), key=lambda path: path.stat().st_size)
    os.truncate(largest, 100)
    for name, message in (("later", "version 7, not 6"), ("cut", "is damaged"), ("none", "does not exist")):
        with pytest.raises(ValueError, match=message):
            Classifier.load(tmp_path / name)


def test_what_cannot_be_saved_is_refused_before_writing(vit, tmp_path):
    with pytest.raises(ValueError, match="not a OneLayer"):
        Classifier("ncc", OneLayer()).fit(*TWO).save(tmp_path / "model")
    with pytest.raises(ValueError, match="Only labels that are"):
        Classifier("ncc", vit).fit(QUERIES, [int, float]).save(tmp_path / "model")
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
def test_a_killed_addition_leaves_the_old(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "model")
    write_bars(tmp_path / "more", 6)
    command = [sys.executable, "-c", KILLED_ADD]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert done.returncode == -signal.SIGKILL
    assert Classifier.load(tmp_path / "model").report_.class_sizes == {"flat": 5, "upright": 5}
