"""Labels given in Python mean what the user meant."""

import os
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from sklearn.exceptions import DataConversionWarning
from sklearn.model_selection import cross_val_score

from ifr_jax import Classifier
from ifr_jax.classifier.inputs import read_labelled
from ifr_jax.classifier.labels import as_list, captions, class_numbers, encode_labels, folder_names
from tests.drawings import bar, write_bars
from tests.trees import write_tree

FOUR = [bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")]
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
NUMBERS = [0, 1, 2, 3] * 5
SIX = [bar(kind, seed) for seed in range(3) for kind in ("flat", "upright")]


def test_a_label_is_read_as_words_unless_a_mapping_gives_others():
    assert captions(["leaf_rust", 7, "{x}"], {7: "a_b"}) == [f"a photo of {x}." for x in ("leaf rust", "a_b", "{x}")]


def test_numbered_folders_score_against_integer_labels(vit, tmp_path):
    assert Classifier("ncc", vit).fit(FOUR, [0, 1, 0, 1]).score(write_bars(tmp_path / "bars", 1, names="01")) == 1


@pytest.mark.usefixtures("pool")
def test_every_label_gets_one_visible_folder_of_its_own():
    names = folder_names([*AWKWARD, "Cat", "cat", "猫 é"])
    for name in names:
        os.makedirs(Path("sorted", name))
    assert sorted(os.listdir("sorted")) == sorted(names) and not any(name.startswith(".") for name in names)
    assert len({name.casefold() for name in names}) == len(names) and names[-1] == "猫 é"


def test_tensors_are_their_values():
    torch = pytest.importorskip("torch")
    forms = [torch.tensor(NUMBERS), list(torch.tensor(NUMBERS)), list(torch.tensor(NUMBERS)[:, None])]
    for labels in (*forms, list(jnp.array(NUMBERS)), [np.array(number) for number in NUMBERS]):
        classes, numbers = encode_labels(as_list(labels))
        assert (classes, numbers.tolist()) == ((0, 1, 2, 3), NUMBERS)


@pytest.mark.parametrize("column", [np.array(NUMBERS)[:, None], pandas.DataFrame({"y": NUMBERS})], ids=type)
def test_a_column_is_used_with_scikit_learns_warning(column):
    with pytest.warns(DataConversionWarning, match="column-vector y"):
        assert as_list(column) == NUMBERS


def test_only_fractions_that_do_not_recur_are_continuous():
    assert encode_labels([0.5, 1.5, 2.5] * 2)[0] == (0.5, 1.5, 2.5)
    assert encode_labels([1.0, 2.0, 3.0, 1])[1].tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match="Unknown label type: continuous"):
        encode_labels(np.random.default_rng(0).random(12).tolist())


@pytest.mark.parametrize("missing", [None, "", " ", "#N/A", "nan", np.nan])
def test_a_missing_label_is_refused(missing):
    assert as_list(["none", "NA"]) == ["none", "NA"]
    with pytest.raises(ValueError, match="missing"):
        as_list(["a", missing])
    with pytest.raises(ValueError, match="missing"):
        as_list(np.ma.array([0, 1], mask=[False, True]))


def test_three_grey_images_in_one_array_are_three_images(vit):
    scores = cross_val_score(Classifier("ncc", vit), np.stack(SIX), [0, 1] * 3, cv=[([0, 1, 2], [3, 4, 5])])
    assert scores.tolist() == [1]


@pytest.mark.parametrize(
    ("one", "other"),
    [("1", "1.0"), (1, "1"), ("caf\u00e9", "cafe\u0301"), ("a b", "a\u00a0b"), ("+ve", "'+ve")],
    ids=ascii,
)
def test_labels_that_are_spelled_alike_are_refused_in_fit_and_match_in_score(one, other, vit):
    with pytest.raises(ValueError, match="may be one class"):
        Classifier("ncc", vit).fit(SIX[:3], [one, "bar", other])
    assert Classifier("ncc", vit).fit(SIX[:2], [one, "bar"]).score(SIX[:2], [other, "bar"]) == 1


def test_two_sources_may_spell_a_class_differently_but_a_letter_keeps_its_case(tmp_path):
    sources = write_tree(tmp_path / "x", "box/1.png a/1.png"), write_tree(tmp_path / "y", "Box/1.png A/1.png")
    assert read_labelled(sources, None, "train").labels == ["a", "box", "A", "box"]


def test_score_lists_both_sets_if_no_label_is_known(classifier):
    with pytest.raises(ValueError, match=r"no label 0, 1\. Its labels are 'flat', 'upright'"):
        classifier.score(SIX, [0, 1] * 3)


def test_score_warns_of_the_labels_that_it_counts_as_wrong(classifier, caplog):
    assert classifier.score(SIX, ["flat", "round"] * 3) == 0.5
    assert "no label 'round'" in caplog.text and "3 of 6 images count as wrong" in caplog.text


def test_a_label_is_never_matched_to_one_of_two_alike_classes():
    assert class_numbers(["Cat", "cat", "CAT", "DOG"], ["cat", "Cat", "dog"]).tolist() == [1, 0, -1, 2]
