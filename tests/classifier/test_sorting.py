"""From no labels to sorted folders: `ifr suggest --copy-to` and `ifr predict --sort-into`."""

import csv
import io
import os
import shutil
from pathlib import Path

import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.cli.main import main
from ifr_jax.features.embedder import Embedder
from tests.drawings import bar

pytestmark = pytest.mark.usefixtures("pool")


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_suggest_lists_and_copies_and_passes_over_broken_files(vit, tmp_path, capsys):
    write_converted(vit, tmp_path / "vit")
    Path("pool/broken.png").write_text("broken")
    before = contents("pool")
    assert main(["suggest", "pool", "--count=2", "--backbone=vit", "--copy-to=picked"]) == 1
    out, err = capsys.readouterr()
    paths = [row["path"] for row in csv.DictReader(io.StringIO(out))]
    assert sorted(Path(path).parent.name for path in paths) == ["flat", "upright"]
    assert sorted(contents("picked").values()) == sorted(before[path] for path in paths)
    assert contents("pool") == before and "pool/broken.png" in err


def test_sorting_respects_what_the_user_dragged_and_the_next_fit_embeds_nothing(saved, vit, monkeypatch, capsys):
    Path("sorted/flat").mkdir(parents=True)
    Image.fromarray(bar("flat", 0)).save("sorted/flat/0.png")
    mine, before = contents("sorted"), contents("pool")
    command = ["predict", str(saved), "pool", "--sort-into=sorted"]
    assert main(command) == 0
    assert mine.items() <= contents("sorted").items() and contents("pool") == before
    assert contents("sorted")["sorted/flat/0 (2).png"] == before["pool/flat/0.png"]
    assert sorted(contents("sorted/upright").values()) == sorted(contents("pool/upright").values())

    os.remove("sorted/flat/0.png")
    shutil.move("sorted/flat/1.png", "sorted/upright/dragged.png")
    corrected = contents("sorted")
    assert main(command) == 0
    assert contents("sorted") == corrected and "left out 8" in capsys.readouterr().err
    monkeypatch.setattr(Embedder, "__call__", None)
    assert Classifier(backbone=vit).fit("sorted").report_.class_sizes == {"flat": 3, "upright": 5}


def test_a_refused_image_stays_loose_until_it_is_known(saved):
    command = ["predict", str(saved), "pool/flat/0.png", "--sort-into=sorted"]
    assert [main([*command, "--reject=0.9999"]) for _ in range(2)] == [0, 0]
    assert list(contents("sorted")) == ["sorted/0.png"]
    assert main(command) == 0
    assert sorted(contents("sorted")) == ["sorted/0.png", "sorted/flat/0.png"]


@pytest.mark.parametrize(
    ("target", "message"), [(".", "would count as a class"), ("model/1", "part of the classifier")]
)
def test_copies_go_neither_around_their_source_nor_into_the_classifier(saved, target, message, capsys):
    shutil.copytree(saved, "model")
    assert main(["predict", "model", "pool", "--sort-into", target]) == 2
    assert message in capsys.readouterr().err


def test_no_label_or_link_leads_out_of_the_folder(vit, capsys):
    fitted = Classifier(backbone=vit).fit(sorted(Path("pool").glob("*/*")), ["../up"] * 4 + ["/"] * 4)
    fitted.save("model")
    assert main(["predict", "model", "pool", "--sort-into=out/sorted"]) == 0
    assert os.listdir("out") == ["sorted"] and len(contents("out/sorted")) == 8
    assert fitted.score("out/sorted") == 1
    assert fitted.partial_fit("out/sorted").report_.class_sizes == {"../up": 8, "/": 8}
    os.mkdir("linked")
    os.symlink("../pool", "linked/%2F")
    assert main(["predict", "model", "pool", "--sort-into=linked"]) == 2
    assert "leads out of" in capsys.readouterr().err and len(contents("pool")) == 8
