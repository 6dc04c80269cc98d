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
from ifr_jax.data.sources.folders import SORTED
from tests.drawings import bar

pytestmark = pytest.mark.usefixtures("pool")


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != SORTED}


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


def test_sorting_respects_what_the_user_dragged_and_the_next_fit_embeds_only_views(saved, vit, embedded, capsys):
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
    embedded.clear()
    assert Classifier(backbone=vit).fit("sorted").report_.class_sizes == {"flat": 3, "upright": 5}
    assert len(embedded) == 8 * 3 and all(view for _, view in embedded)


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
    assert fitted.partial_fit("out/sorted").report_.class_sizes == {"../up": 4, "/": 4}
    os.mkdir("linked")
    os.symlink("../pool", "linked/%2F")
    assert main(["predict", "model", "pool", "--sort-into=linked"]) == 2
    assert "leads out of" in capsys.readouterr().err and len(contents("pool")) == 8


def sort(model, *arguments):
    assert main(["predict", str(model), *arguments]) == 0


def test_what_a_person_deleted_or_took_out_stays_away(saved):
    sort(saved, "pool", "--sort-into=sorted")
    os.remove("sorted/flat/0.png")
    shutil.move("sorted/upright/1.png", "elsewhere.png")
    before = contents("sorted")
    sort(saved, "pool", "--sort-into=sorted")
    assert contents("sorted") == before and len(before) == 6


def test_a_suggestion_that_was_deleted_stays_away(saved):
    for _ in range(2):
        assert main(["suggest", "pool", "--count=2", f"--model={saved}", "--copy-to=picked"]) == 0
        os.remove(min(contents("picked")))
    assert not contents("picked")


@pytest.mark.parametrize("backup", ["sorted/backup", "sorted/flat/old"])
def test_a_backup_in_the_folder_keeps_nothing_from_being_sorted(saved, backup):
    shutil.copytree("pool", backup)
    sort(saved, "pool", "--sort-into=sorted")
    assert [len(list(Path("sorted", label).glob("*.png"))) for label in ("flat", "upright")] == [4, 4]


@pytest.mark.parametrize("target", ["inbox", "inbox/sorted"])
def test_sorting_into_the_input_sorts_each_image_once(saved, target, capsys):
    os.mkdir("inbox")
    for number, path in enumerate(contents("pool")):
        shutil.copy(path, f"inbox/{number}.png")
    for _ in range(2):
        sort(saved, "inbox", "--sort-into", target)
        assert len(capsys.readouterr().out.splitlines()) == 9 and len(contents("inbox")) == 16


def test_a_path_that_is_given_twice_is_copied_once(saved, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"pool/flat/0.png\n" * 2)))
    sort(saved, "-", "--sort-into=sorted")
    assert list(contents("sorted")) == ["sorted/flat/0.png"]


@pytest.mark.parametrize("labels", [["a/b", "no_label"], ["train", "test"]])
def test_a_sorted_folder_is_read_with_the_labels_that_were_sorted(saved, vit, labels):
    renamed = Classifier.load(saved)
    renamed.classes_ = labels
    renamed.save("model")
    sort("model", "pool", "--sort-into=sorted")
    assert Classifier(backbone=vit).fit("sorted").report_.class_sizes == dict.fromkeys(labels, 4)


def test_guesses_count_in_no_accuracy_until_a_person_has_corrected_one(saved, vit, tmp_path, capsys):
    write_converted(vit, tmp_path / "vit")
    sort(saved, "pool", "--sort-into=sorted")
    for command in (["fit", "sorted", "--output=model", "--backbone=vit"], ["score", str(saved), "sorted"]):
        assert main([*command, "--report=page.html"]) == 0
        for text in (capsys.readouterr().out, Path("page.html").read_text()):
            assert "8 of the images do not count" in text and "accuracy is unknown" in text
    assert Classifier.load(saved).partial_fit("sorted").report_.num_held_out == 10
    assert Classifier.load(saved).edit(rename={"flat": "Flat"}).partial_fit("sorted").report_.num_held_out == 10
    shutil.move("sorted/flat/0.png", "sorted/upright/moved.png")
    assert Classifier(backbone=vit).fit("sorted").report_.num_held_out == 8


def test_a_guess_does_not_overrule_a_person(saved):
    corrected = Classifier.load(saved).partial_fit(["pool/flat/0.png"], ["upright"])
    sort(saved, "pool", "--sort-into=sorted")
    assert corrected.partial_fit("sorted").report_.class_sizes == {"flat": 8, "upright": 10}


def test_a_kill_leaves_no_cut_image_and_the_next_run_finishes(saved, monkeypatch):
    def kill_at_an_image(partial, path, replace=os.replace):
        if Path(path).name == "2.png":
            monkeypatch.setattr(Path, "unlink", lambda *_, **__: None)  # A killed process tidies nothing.
            raise SystemExit
        replace(partial, path)

    with monkeypatch.context() as monkeypatch, pytest.raises(SystemExit):
        monkeypatch.setattr(os, "replace", kill_at_an_image)
        sort(saved, "pool", "--sort-into=sorted")
    assert sorted(Path(path).suffix for path in contents("sorted")) == ["", ".partial", ".png", ".png"]
    sort(saved, "pool", "--sort-into=sorted")
    assert contents("sorted") == {path.replace("pool", "sorted"): data for path, data in contents("pool").items()}
