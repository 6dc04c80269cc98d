"""Every image is answered from its own pixels, or counted."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageSequence

from ifr_jax import Classifier
from ifr_jax.cli import predict
from ifr_jax.cli.main import main
from ifr_jax.data import images
from tests.drawings import bar
from tests.samples import encoded

KINDS = ["flat", "upright", "upright", "flat", "upright", "flat"]


def frames():
    first, *rest = (Image.fromarray(bar(kind, seed)) for seed, kind in enumerate(KINDS))
    return ImageSequence.Iterator(Image.open(io.BytesIO(encoded(first, "TIFF", save_all=True, append_images=rest))))


def camera():
    buffer = np.empty_like(bar("flat"))
    for seed, kind in enumerate(KINDS):
        buffer[:] = bar(kind, seed)
        yield buffer


def test_an_iterator_may_reuse_its_object(classifier, vit):
    for stream in (frames, camera):
        assert classifier.predict(stream()).tolist() == KINDS
        assert Classifier("ncc", vit).fit(stream(), KINDS).predict([bar("flat"), bar("upright")]).tolist() == KINDS[:2]


def test_a_list_that_holds_one_film_again_and_again_is_named(classifier, caplog):
    classifier.predict(list(frames()))
    assert "number 1 is the same object as the one before" in caplog.text


def test_an_image_whose_file_was_closed_is_named(classifier, bars):
    with Image.open(bars / "flat/0.png") as image:
        pass
    with pytest.raises(ValueError, match=r"number 0 .its file was closed"):
        classifier.predict([image])


def test_each_file_that_vanishes_in_mid_run_is_counted(saved, bars, tmp_path, monkeypatch, capsys):
    folder, file_source = shutil.copytree(bars, tmp_path / "bars"), predict.file_source

    def vanishing(found):
        shutil.rmtree(folder / "upright", ignore_errors=True)
        return file_source(found)

    monkeypatch.setattr(predict, "file_source", vanishing)
    assert main(["predict", str(saved), str(folder)]) == 1
    printed = capsys.readouterr()
    assert [Path(line).parent.name for line in printed.out.splitlines()[1:]] == ["flat"] * 5
    assert "5 of 10 could not be read" in printed.err


def test_files_in_other_formats_are_counted(saved, bars, tmp_path, capsys):
    folder = shutil.copytree(bars, tmp_path / "bars")
    for name in ("a.dcm", "flat/b.DCM", "c.jp2", "d.cr2", ".DS_Store"):
        (folder / name).write_bytes(b"II*\0" if name == "d.cr2" else bytes(200))
    assert main(["predict", str(saved), str(folder)]) == 0
    printed = capsys.readouterr()
    assert len(printed.out.splitlines()) == 11 and "are skipped: 2 .dcm, 1 .jp2, 1 .cr2." in printed.err


def test_a_large_jpeg_is_decoded_once_and_small(vit, tmp_path, monkeypatch):
    sizes, in_rgb = [], images.in_rgb
    monkeypatch.setattr(images, "in_rgb", lambda image: sizes.append(image.size) or in_rgb(image))
    for kind in KINDS[:2]:
        Image.fromarray(bar(kind)).resize((2400, 1600), 0).save(tmp_path / f"{kind}.jpg")
    fitted = Classifier("ncc", vit).fit(sorted(tmp_path.glob("*.jpg")), KINDS[:2])
    assert fitted.predict(tmp_path / "upright.jpg").tolist() == ["upright"]
    assert sizes == [(300, 200)] * 3


def test_fit_says_how_it_read_the_folder_before_it_loads_the_backbone(bars, tmp_path, capsys):
    assert main(["fit", str(bars), f"--output={tmp_path}/model", f"--backbone={tmp_path}/missing"]) == 2
    said, *_, error = capsys.readouterr().err.splitlines()
    assert "2 classes" in said and "missing" in error
