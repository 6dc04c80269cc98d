"""From no labels to sorted folders: `ifr suggest`, `predict --sort-into`, and paths from standard input."""

import csv
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.backbones.saving import write_converted
from ifr_jax.classifier import saving, suggesting
from ifr_jax.classifier.labels import folder_names
from ifr_jax.cli.main import main
from ifr_jax.features.embedder import Embedder
from tests.drawings import bar

AWKWARD = [
    "../up",
    "/etc",
    "..",
    "",
    ".hidden",
    "a\\b",
    "CON",
    "x" * 300,
    "é" * 300,
    "Thumbs.db",
    "a%2Fb",
    "a/b",
    1,
    "1",
]


@pytest.fixture(autouse=True)
def pool(tmp_path, monkeypatch):
    """Files in two folders share their names."""
    monkeypatch.chdir(tmp_path)
    for kind in ("flat", "upright"):
        os.makedirs(f"pool/{kind}")
        for number in range(4):
            Image.fromarray(bar(kind, 200 + number)).save(f"pool/{kind}/{number}.png")


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def clusters(sizes):
    kinds = np.repeat(np.arange(len(sizes)), sizes)
    return kinds, np.eye(16)[kinds] + np.random.default_rng(0).normal(0, 0.05, (len(kinds), 16))


def test_the_picks_are_those_of_the_plain_greedy_rule():
    kernel = np.random.default_rng(0).uniform(size=(40, 30)) ** 8
    covered, expected = np.zeros(30), []
    for _ in range(8):
        expected.append(np.maximum(kernel, covered).sum(axis=1).argmax())
        covered = np.maximum(covered, kernel[expected[-1]])
    assert suggesting.herd(kernel.T, np.zeros(30), 8, rounds=0) == expected


def test_a_first_pick_between_two_groups_is_reconsidered():
    kernel = np.array([[0.6, 1, 0], [0.6, 0, 1]])
    assert ([suggesting.herd(kernel, np.zeros(2), 2, rounds) for rounds in (0, 1)]) == [[0, 1], [2, 1]]


@pytest.mark.parametrize("max_covered", [4096, 200], ids=["whole", "sampled"])
def test_every_cluster_is_picked_unless_it_is_labelled(monkeypatch, max_covered):
    monkeypatch.setattr(suggesting, "_MAX_COVERED", max_covered)
    kinds, vectors = clusters([900, 100, 100, 100])
    pool = np.arange(len(kinds))
    assert sorted(kinds[suggesting.pick(vectors.__getitem__, pool, 4)]) == [0, 1, 2, 3]
    assert sorted(kinds[suggesting.pick(vectors.__getitem__, pool, 2, vectors[[0, 1, 2, 900]])]) == [2, 3]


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


def test_nothing_is_suggested_twice_or_once_labelled(classifier):
    labelled = classifier.model_.paths[0]
    assert sorted(classifier.suggest([labelled, "pool/flat/0.png", "pool/flat/0.png", "pool/upright/1.png"], 9)) == [
        1,
        3,
    ]
    assert classifier.suggest([labelled], 1) == []
    assert Path(classifier.suggest("pool", 1)[0]).is_file()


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


def test_every_label_gets_one_visible_folder_of_its_own():
    names = folder_names([*AWKWARD, "Cat", "cat", "猫 é"])
    for name in names:
        os.makedirs(Path("sorted", name))
    assert sorted(os.listdir("sorted")) == sorted(names) and not any(name.startswith(".") for name in names)
    assert len({name.casefold() for name in names}) == len(names) and names[-1] == "猫 é"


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


def test_one_image_is_not_padded_and_loading_traces_no_fit(saved, monkeypatch):
    monkeypatch.setattr(saving, "_traced_state", None)
    monkeypatch.setattr(Embedder, "batch_size", None)
    assert Classifier.load(saved).predict("pool/flat/0.png").tolist() == ["flat"]


@pytest.mark.slow
def test_each_line_is_answered_before_the_next_and_nothing_unused_is_imported(saved):
    command = [sys.executable, "-X", "importtime", "-m", "ifr_jax", "predict", str(saved), "-"]
    with (
        open("errors", "w") as errors,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        answers = [process.stdout.readline()]
        for line in (b"pool/flat/0.png\r\n", b"\ngone.png\n", b"pool/upright/0.png\n"):
            process.stdin.write(line)
            process.stdin.flush()
            answers.append(process.stdout.readline())
    assert [answer.split(b",")[1] for answer in answers] == [b"label", b"flat", b"", b"upright"]
    assert process.returncode == 1
    imported = {line.rpartition("|")[2].strip() for line in Path("errors").read_text().splitlines()}
    assert "jax" in imported and not imported & {"sklearn", "scipy.stats", "matplotlib", "pandas", "torch"}
