"""When two spellings are one class."""

import pytest

from ifr_jax.text import label_key


@pytest.mark.parametrize(
    "spellings",
    [
        ["box", "Box", " BOX ", "box\u200b", "\ufeffbox", "\uff42\uff4f\uff58"],
        ["caf\u00e9", "cafe\u0301", "CAF\u00c9"],
        ["a b", "a\u00a0b", "a  b"],
        ["1", "1.0", "1,00", "1.000000", "1.000e+00"],
        ["+ve", "'+ve"],
    ],
)
def test_spellings_of_one_class_have_one_key(spellings):
    assert set(map(label_key, spellings)) == {spellings[0]}


@pytest.mark.parametrize("labels", ["a A", "é É e", "7 007", "1 1,000", "1.1 1.10", "103 10³", "A+ A-", "Maße Masse"])
def test_different_classes_have_different_keys(labels):
    assert len(set(map(label_key, labels.split()))) == len(labels.split())
