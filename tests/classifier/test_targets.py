"""Labels given in Python mean what the user meant."""

import jax.numpy as jnp
import numpy as np
import pandas
import pytest
from sklearn.exceptions import DataConversionWarning
from sklearn.model_selection import cross_val_score

from ifr_jax import Classifier
from ifr_jax.classifier.labels import as_list, class_numbers, encode_labels
from tests.drawings import bar

SIX = [bar(kind, seed) for seed in range(3) for kind in ("flat", "upright")]
NUMBERS = [0, 1, 2, 3] * 5


def test_tensors_are_their_values():
    torch = pytest.importorskip("torch")
    forms = [torch.tensor(NUMBERS), list(torch.tensor(NUMBERS)), list(torch.tensor(NUMBERS)[:, None])]
    for labels in (*forms, list(jnp.array(NUMBERS)), [np.array(number) for number in NUMBERS]):
        classes, numbers = encode_labels(as_list(labels))
        assert (classes.tolist(), numbers.tolist()) == ([0, 1, 2, 3], NUMBERS)


@pytest.mark.parametrize("column", [np.array(NUMBERS)[:, None], pandas.DataFrame({"y": NUMBERS})], ids=type)
def test_a_column_is_used_with_scikit_learns_warning(column):
    with pytest.warns(DataConversionWarning, match="column-vector y"):
        assert as_list(column) == NUMBERS


def test_only_fractions_that_do_not_recur_are_continuous():
    assert encode_labels([0.5, 1.5, 2.5] * 2)[0].tolist() == [0.5, 1.5, 2.5]
    assert encode_labels([1.0, 2.0, 3.0, 1])[1].tolist() == [0, 1, 2, 0]
    with pytest.raises(ValueError, match="Unknown label type: continuous"):
        encode_labels(np.random.default_rng(0).random(12).tolist())


def test_what_may_be_a_missing_label_is_named_or_refused(caplog):
    assert as_list(["a", "", "#N/A", "none"]) == ["a", "", "#N/A", "none"]
    assert "class: number 1 (''), number 2 ('#N/A')." in caplog.text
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
def test_labels_that_are_spelled_alike_warn_in_fit_and_match_in_score(one, other, vit, caplog):
    Classifier("ncc", vit).fit(SIX[:3], [one, "bar", other])
    assert all(text in caplog.text for text in ("spelled alike", ascii(one), ascii(other)))
    assert Classifier("ncc", vit).fit(SIX[:2], [one, "bar"]).score(SIX[:2], [other, "bar"]) == 1


def test_score_lists_both_sets_if_no_label_is_known(classifier):
    with pytest.raises(ValueError, match=r"no label 0, 1\. Its labels are 'flat', 'upright'"):
        classifier.score(SIX, [0, 1] * 3)


def test_score_warns_of_the_labels_that_it_counts_as_wrong(classifier, caplog):
    assert classifier.score(SIX, ["flat", "round"] * 3) == 0.5
    assert "no label 'round'" in caplog.text and "3 of 6 images count as wrong" in caplog.text


def test_a_label_is_never_matched_to_one_of_two_alike_classes():
    assert class_numbers(["Cat", "cat", "CAT", "DOG"], ["cat", "Cat", "dog"]).tolist() == [1, 0, -1, 2]
