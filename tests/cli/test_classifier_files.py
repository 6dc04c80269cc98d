"""By default the classifier's commands replace nothing of a user's, and what they write tells nothing of the user."""

import io
import os
import pickle
import shutil
import sqlite3
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.classifier.places import picture_of
from ifr_jax.cli.main import main
from ifr_jax.storage.privacy import shareable_names
from tests.drawings import bar

FIT = ["fit", "photos", "--backbone=vit", "--output=model"]


@pytest.fixture(scope="module")
def prepared(vit, tmp_path_factory):
    """Each class has one drawing of the other's kind, so that reports have mistakes to name."""
    home = tmp_path_factory.mktemp("prepared")
    write_converted(vit, home / "vit")
    for root, first in (("photos", 0), ("later", 50)):
        for number in range(first, first + 10):
            label, kind = ("flat", "upright")[number % 2], ("flat", "upright")[(number + (number < first + 2)) % 2]
            (home / root / label).mkdir(parents=True, exist_ok=True)
            Image.fromarray(bar(kind, number)).save(home / root / label / f"secret{number}.png")
    return home


@pytest.fixture(autouse=True)
def home(prepared, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := shutil.copytree(prepared, tmp_path / "alice")))
    monkeypatch.chdir(home)
    return home


def contents(place):
    paths = Path(place).rglob("*") if Path(place).is_dir() else [Path(place)]
    return {path: path.read_bytes() for path in paths if path.is_file()}


def everything_in(*places):
    return b"".join(os.fsencode(path) + data for place in places for path, data in contents(place).items())


@pytest.mark.parametrize(
    "command",
    [
        "fit photos --backbone=vit --output=mine",
        "fit photos --backbone=vit --output=mine --overwrite",
        "fit photos --backbone=vit --output=model --report=mine/page.html",
        "add MODEL photos --output=mine",
        "add MODEL photos --output=model --report=mine/page.html",
        "edit MODEL --rename flat wide --output=mine",
        "score MODEL later --report=mine/page.html",
        "explain MODEL later/flat/secret50.png --output=photos/flat/secret0.png",
        "tokens photos --backbone=vit --output=photos/flat/secret0.png",
        "export MODEL --output=mine/model.onnx",
        "convert vit --output=mine",
    ],
)
def test_a_users_file_under_any_name_that_a_command_uses_is_refused(command, saved):
    for name in ("page.html", "model.onnx", "CURRENT.ifr", "1/_CHECKPOINT_METADATA"):
        Path("mine", name).parent.mkdir(parents=True, exist_ok=True)
        Path("mine", name).write_text("precious")
    before = contents("mine") | contents("photos")
    assert main(command.replace("MODEL", str(saved)).split()) == 2
    assert contents("mine") | contents("photos") == before and not Path("model").exists()


@pytest.mark.parametrize(
    "command", ["predict MODEL later --sort-into=mine", "suggest later --count=9 --model=MODEL --copy-to=mine"]
)
def test_copies_go_beside_a_users_files_of_the_same_names(command, saved):
    for path in Path("later").glob("*/*"):
        for folder in ("mine", "mine/flat", "mine/upright"):
            os.makedirs(folder, exist_ok=True)
            Path(folder, path.name).write_text("precious")
    before = contents("mine")
    assert main(command.replace("MODEL", str(saved)).split()) == 0
    assert before.items() < contents("mine").items()


def test_a_page_is_replaced_until_the_user_edits_it(saved):
    command = ["score", str(saved), "later", "--report=page.html"]
    assert [main(command), main(command)] == [0, 0]
    Path("page.html").write_text(Path("page.html").read_text() + "My remarks")
    assert [main(command), main([*command, "--overwrite"])] == [2, 0]


def test_the_page_and_the_copies_are_written_though_the_reader_has_gone(monkeypatch):
    for command in ([*FIT, "--report=page.html"], ["predict", "model", "later", "--sort-into=sorted"]):
        reading, writing = os.pipe()
        os.close(reading)
        with open(writing, "w", buffering=1) as closed, monkeypatch.context() as patch:
            patch.setattr(sys, "stdout", closed)
            assert main(command) == 141
    assert "Accuracy" in Path("page.html").read_text() and len(list(Path("sorted").glob("*/*"))) == 10


@pytest.mark.parametrize("is_absolute", [False, True])
def test_no_default_output_has_the_home_folder_or_a_picture_or_an_images_name(home, is_absolute, capsys):
    at = f"{home}/" if is_absolute else ""
    assert main(["fit", f"{at}photos", f"--backbone={at}vit", "--output=model", "--report=fit.html"]) == 0
    assert main(["score", "model", f"{at}later", "--report=score.html"]) == 0
    assert main(["add", "model", f"{at}later", "--output=added", "--report=add.html"]) == 0
    assert main(["edit", "added", "--remove", f"{at}later/flat", "--output=edited"]) == 0
    assert main(["explain", "model", f"{at}later/flat/secret50.png", "--output=why.svg"]) == 0
    assert main(["info", "model", "--json"]) == 0
    assert is_absolute or "alice" not in "".join(capsys.readouterr())
    Path("pickle").write_bytes(pickle.dumps(fitted := Classifier(backbone=f"{at}vit").fit(f"{at}photos")))

    pages, classifiers = ("fit.html", "score.html", "add.html", "why.svg"), ("model", "added", "edited", "pickle")
    assert b"alice" not in everything_in(*pages, *classifiers) and b"secret" not in everything_in(*classifiers)
    assert all(b"flat/secret" in everything_in(page) for page in pages)
    assert "shows some of your images" in Path("fit.html").read_text().partition("<dl")[0]
    assert all(Classifier.load(name).info()["holds"]["thumbnails"] == 0 for name in classifiers[:3])

    fitted.save("kept", keep_images=True)
    thumbnail = Classifier.load("kept").model_.examples[0].thumbnail
    assert thumbnail in everything_in("kept") and b"flat/secret0.png" in everything_in("kept")
    assert b"alice" not in everything_in("kept") and thumbnail not in everything_in(*classifiers)
    for path in Path(os.environ["IFR_JAX_CACHE"]).glob("features/*"):
        assert not sqlite3.connect(path).execute("SELECT 1 FROM blocks WHERE instr(data, ?)", [thumbnail]).fetchall()


@pytest.mark.parametrize("labels", [["a", "b"], [Fraction(0), Fraction(1)]], ids=["saved", "not_saved"])
def test_no_pickle_names_a_local_backbone(home, labels):
    images = [next(Path("photos", name).iterdir()) for name in ("flat", "upright")]
    pickled = pickle.dumps(Classifier(backbone=f"../{home.name}/vit").fit(images, labels))
    assert b"alice" not in pickled and pickle.loads(pickled).predict(images).tolist() == labels


def test_kept_images_stay_until_private_drops_them_from_the_page_too():
    def holds():
        return Classifier.load("model").info()["holds"]

    assert [main([*FIT, "--keep-images"]), main(["add", "model", "later"])] == [0, 0]
    assert holds() == {"features": 20, "thumbnails": 20, "names": 20}
    assert main(["add", "model", "later", "--private", "--report=page.html"]) == 0
    assert holds() == {"features": 20, "thumbnails": 0, "names": 0}
    page = Path("page.html").read_text()
    assert "disagreed" in page and "secret" not in page and "<img" not in page


def test_explain_shows_the_neighbours_files_only_where_they_are_unchanged(monkeypatch, tmp_path):
    def nearest():
        figure = Classifier.load("model").explain(io.BytesIO(query))
        return [np.asarray(image.get_array()) for image in figure.axes[2].images]

    query = Path("photos/flat/secret2.png").read_bytes()
    assert [main([*FIT, "--keep-images"]), main(["edit", "model", "--private", "--output=private"])] == [0, 0]
    (kept,) = (own for own in Classifier.load("model").model_.examples if own.path == "flat/secret2.png")
    shutil.copytree("private", "model", dirs_exist_ok=True)
    np.testing.assert_array_equal(nearest(), [picture_of(kept)])
    shutil.copy("later/flat/secret52.png", "photos/flat/secret2.png")
    assert nearest() == []


def test_names_from_several_disks_tell_nothing_of_either(home):
    paths = [f"{home}/photos/cat/1.png", f"{home}/2.png", "/mnt/bob/photos/dog/3.png"]
    assert list(shareable_names(paths).values()) == ["photos/cat/1.png", "2.png", "dog/3.png"]
    assert list(shareable_names(["photos/cat/old/1.png", "photos/dog/2.png"]).values()) == [
        "cat/old/1.png",
        "dog/2.png",
    ]
