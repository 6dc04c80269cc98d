"""`ifr fit`, `ifr add` and `ifr score`."""

import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from tests.drawings import bar, write_bars


def test_fit_says_how_it_read_the_folder_before_it_loads_the_backbone(bars, tmp_path, capsys):
    assert main(["fit", str(bars), f"--output={tmp_path}/model", f"--backbone={tmp_path}/missing"]) == 2
    said, *_, error = capsys.readouterr().err.splitlines()
    assert "2 classes" in said and "missing" in error


@pytest.mark.usefixtures("beside_bars")
def test_flags_say_how_to_read_the_folder(vit, tmp_path):
    write_converted(vit, tmp_path / "vit")
    write_bars(tmp_path / "days", names=("box/day0", "disc/day0"))
    rows = [f"bars/{kind}/{n}.png,{n},{name}" for kind, name in (("flat", "平"), ("upright", "縦")) for n in range(5)]
    (tmp_path / "list.csv").write_text("\n".join(["写真,label,向き", *rows]), encoding="shift_jis")
    listed = ["list.csv@encoding=shift_jis", "--path-column=写真", "--label-column=向き"]
    for source, classes in ((["days", "--class-depth=1"], ["box", "disc"]), (listed, ["平", "縦"])):
        assert main(["fit", *source, "--output=model", "--backbone=vit", "--method=ncc", "--overwrite"]) == 0
        assert Classifier.load("model").classes_.tolist() == classes


def test_score_names_what_went_wrong(saved, tmp_path, capsys):
    for label, kind, seeds in [("flat", "flat", range(50, 56)), ("upright", "flat", [60, 61]), ("odd", "flat", [62])]:
        (tmp_path / "new" / label).mkdir(parents=True)
        for seed in seeds:
            Image.fromarray(bar(kind, seed)).save(tmp_path / "new" / label / f"{seed}.png")
    assert main(["score", str(saved), str(tmp_path / "new"), "--report", str(tmp_path / "page.html")]) == 0
    out, err = capsys.readouterr()
    assert "Accuracy: 66.7% of 9 images" in out and "counts alike: 33.3%" in out
    assert "never predicted:\n  upright\n" in out and "upright: 0% of 2" in out and "flat: 100% of 6" in out
    assert all(name in out for name in ("upright/60.png", "upright/61.png", "odd/62.png"))
    assert "has no label 'odd'" in err and "61.png" in (tmp_path / "page.html").read_text()


def test_score_leaves_out_the_images_that_were_fitted_to_and_their_copies(saved, bars, tmp_path, capsys):
    command = ["score", str(saved), str(write_bars(tmp_path / "more", 7)), f"--report={tmp_path}/page.html"]
    Image.open(bars / "flat/0.png").resize((192, 128), Image.Resampling.NEAREST).save(tmp_path / "more/flat/large.png")
    assert main(command) == 0
    for text in (capsys.readouterr().out, (tmp_path / "page.html").read_text()):
        assert "11 of the images do not count" in text and " of 4 images" in text
    assert main(["score", str(saved), str(bars)]) == 0
    assert "%" not in capsys.readouterr().out


def test_add_writes_a_page_and_says_what_its_estimate_cannot_know(saved, tmp_path, capsys):
    more, page = write_bars(tmp_path / "more", 1), tmp_path / "page.html"
    assert main(["add", str(saved), str(more), "--output", str(tmp_path / "model"), "--report", str(page)]) == 0
    assert "one sitting. Photograph" in capsys.readouterr().out and "one sitting. Photograph" in page.read_text()
