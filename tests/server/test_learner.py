"""Labelling, through the requests that the page makes."""

import io
import shutil

import numpy as np
import pytest
from PIL import Image

from benchmarks.timing import Compilations
from ifr_jax import Classifier
from ifr_jax.classifier import saving
from ifr_jax.cli.main import main
from ifr_jax.errors import InputError
from ifr_jax.server import learner
from tests.drawings import bar


def png(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def sizes(client):
    model = client.state()["model"]
    return dict(zip(model["classes"], model["sizes"], strict=True))


def test_the_classifier_is_that_of_one_fit_to_the_labels(serve, teach, photos, vit, tmp_path):
    before, model = contents(photos), tmp_path / "model"
    with serve(photos) as client:
        assert client.upload("/api/predict", ("a.png", png(bar("flat")))).status == 409
        assert len(client.state(lambda state: len(state["suggested"]) == 12)["images"]) == 12
        ids = teach(client)
        client.state()
        client.post("/api/labels", labels={ids["flat2"]: None, ids["flat3"]: "flat"})
        client.post("/api/skip", images=[ids["flat4"]])
        state, labels = client.state(), client.get("/api/labels.csv").body
        assert client.upload("/api/predict", ("a.png", png(bar("flat")))).json()[0]["label"] == "flat"
        guesses = client.get("/api/guesses.csv").body.decode().splitlines()
    assert contents(photos) == before
    assert not [path for path, content in contents(model).items() if b"flat0" in content or b"photos" in content]
    assert guesses[:2] == ["path,label,guess,probability,familiarity", "flat0.png,flat,,,"]
    assert guesses[3].startswith("flat2.png,,flat,0.") and guesses[3].count(",") == 4 and len(guesses) == 13

    (photos / "labels.csv").write_bytes(labels)
    paths, loaded = [photos / name for _, name in state["images"]], Classifier.load(model)
    expected = Classifier(backbone=vit).fit(photos / "labels.csv").predict_proba(paths)
    np.testing.assert_allclose(loaded.predict_proba(paths), expected, atol=1e-4)
    np.testing.assert_allclose([guess[1] for guess in state["guesses"]], expected.max(axis=1), atol=1e-3)
    assert loaded.info()["holds"] == {"features": 6, "thumbnails": 0, "names": 0}


def test_one_more_label_compiles_nothing(client, teach):
    ids, compilations = teach(client), Compilations()
    client.state()
    client.post("/api/labels", labels={ids["flat3"]: "flat"})
    client.state(lambda state: state["stored"] and state["learned"] == state["version"])
    with compilations.during(on_any_thread=True) as programs:
        client.post("/api/labels", labels={ids["flat4"]: "flat"})
        assert sizes(client) == {"flat": 5, "upright": 3}
    assert not programs


def test_labels_that_were_never_saved_are_learned_at_the_next_start(serve, teach, photos, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise InputError("The disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(saving, "save", fail)
        with serve(photos) as client:
            teach(client)
            assert client.state(lambda state: state["errors"])["errors"] == {"save": "The disk is full"}
    with serve(photos) as client:
        assert sizes(client) == {"flat": 3, "upright": 3}
    assert Classifier.load(tmp_path / "model").info()["images"] == 6


def test_a_classifier_keeps_its_images_from_elsewhere_and_its_integer_labels(serve, saved, photos, tmp_path):
    classifier = Classifier.load(saved)
    classifier.classes_ = [1, 2]
    classifier.save(tmp_path / "model")
    with serve(photos) as client:
        ids = [image for image, _ in client.state()["images"]]
        client.post("/api/classes/add", name="3")
        client.post("/api/labels", labels={ids[0]: "1", ids[1]: "3", ids[2]: "3"})
        removal = client.post("/api/classes/remove", name="2").json()
        assert sizes(client) == {"1": 6, "3": 2}
        client.state(lambda state: state["stored"])
        client.post("/api/undo", ticket=removal["ticket"])
        client.post("/api/classes/merge", name="3", to="2")
    assert Classifier.load(tmp_path / "model").info()["classes"] == {1: 6, 2: 7}


def test_a_second_writer_is_refused(client, teach, photos, bars, tmp_path, capsys):
    teach(client)
    client.state(lambda state: state["model"] and state["stored"])
    model = str(tmp_path / "model")
    for command in (["add", model, str(bars)], ["serve", model, "--images", str(photos), "--port", "0"]):
        assert main(command) == 2 and "Another command is writing" in capsys.readouterr().err
    assert main(["info", model]) == 0


def test_nothing_outside_the_folder_is_served(serve, photos, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (secret := outside / "secret.png").write_bytes(png(bar("flat", 1)))
    (photos / "link.png").symlink_to(secret)
    (photos / learner.ADDED).symlink_to(outside)
    (photos / "broken.png").write_text("no image")
    shutil.copy(photos / "flat0.png", photos / "copy.png")
    with serve(photos) as client:
        state = client.state()
        assert len(state["images"]) == 12 and state["problems"]["count"] == 3
        for path in ("/api/images/../../outside/secret.png", f"/api/images/{secret}", "/api/images/..%2Foutside"):
            assert client.get(path).status == 404
        for path in ("/page/../journal.py", "/page/%2e%2e/journal.py", f"/page/{secret}"):
            assert client.get(path).status == 404
        assert client.post("/api/skip", images=[str(secret)]).status == 404
        assert client.upload("/api/images", ("new.png", png(bar("flat", 2)))).status == 400

        image = next(image for image, name in state["images"] if name == "flat1.png")
        assert Image.open(io.BytesIO(client.get(f"/api/images/{image}").body)).size == (96, 64)
        (photos / "flat1.png").unlink()
        (photos / "flat1.png").symlink_to(secret)
        assert client.get(f"/api/images/{image}").status == 400
    assert list(outside.iterdir()) == [secret]


def test_a_dropped_file_joins_the_folder_and_replaces_none(client, photos):
    first, second = png(bar("flat", 1)), png(bar("flat", 2))
    ids = [client.upload("/api/images", ("../../a.png", own)).json()["id"] for own in (first, second, first)]
    assert client.upload("/api/images", ("b.png", b"no image")).status == 400
    assert contents(photos / "added") == {photos / "added/a.png": first, photos / "added/a (2).png": second}
    assert ids[0] == ids[2] and [ids[1], "added/a (2).png"] in client.state()["images"]


def test_a_normal_class_alone_finds_defects_and_stays_normal(serve, photos, tmp_path):
    with serve(photos) as client:
        ids = {name: image for image, name in client.state()["images"]}
        client.post("/api/classes/add", name="flat")
        client.post("/api/labels", labels={ids[f"flat{number}.png"]: "flat" for number in range(4)})
        assert client.state()["model"] is None
        client.post("/api/classes/normal", name="flat")
        client.post("/api/classes/rename", name="flat", to="sound")
        guesses = dict(zip(ids, client.state()["guesses"], strict=True))
        (answer,) = client.upload("/api/predict", ("a.png", (photos / "upright0.png").read_bytes())).json()
        colours = np.array(client.get(f"/api/images/{ids['upright0.png']}/defects").json()["colours"])
        assert client.get("/api/guesses.csv").body.startswith(b"path,label,guess,probability,familiarity,anomaly\n")
    (expected,) = Classifier.load(tmp_path / "model").anomaly_score([photos / "upright0.png"])
    assert answer["anomaly"] == pytest.approx(expected, 1e-3) == guesses["upright0.png"][3]
    assert expected > 1 and colours.shape[2] == 4 and colours[..., 3].any()
    with serve(photos) as client:
        assert client.state()["normal"] == "sound"


def test_a_formula_stays_text_in_the_labels(client, teach):
    teach(client, shots=1)
    client.post("/api/classes/rename", name="flat", to="=1+1")
    assert client.get("/api/labels.csv").body == b"path,label\nflat0.png,'=1+1\nupright0.png,upright\n"


def test_deep_images_are_read_by_the_levels_of_the_whole_folder(serve, teach, photos, tmp_path):
    for path in photos.iterdir():
        white = 4000 if path.stem == "flat5" else 1000
        path.write_bytes(png(np.asarray(Image.open(path)).astype(np.uint16) // 255 * white))
    with serve(photos) as client:
        ids = teach(client)
        client.state()
        client.post("/api/labels", labels={ids["flat5"]: "flat"})
        assert sizes(client) == {"flat": 4, "upright": 3}
        assert set(client.state()["tested"]) <= set(ids.values())


def test_a_classifier_that_cannot_learn_more_is_refused(classifier, photos, tmp_path):
    saved = saving.Saved(classifier.model_.replace(support=None), classifier.report_, None)
    with pytest.raises(InputError, match="leave out --images"):
        learner.Learner(tmp_path / "model", photos, "fast", saved)
