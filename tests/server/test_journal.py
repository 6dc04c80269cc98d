import pytest

from ifr_jax import Classifier
from ifr_jax.errors import InputError
from ifr_jax.server.journal import Classes, Journal, Mark, ids_of
from ifr_jax.storage.folders import JOURNAL, is_vacant

CAT, DOG = Mark("cat"), Mark("dog")


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path, None)
    journal.change_class("add", "cat")
    journal.change_class("add", "dog")
    journal.mark({"1": CAT, "2": DOG, "3": Mark(None, "skip")})
    return journal


def test_a_change_is_on_disk_when_its_call_returns(journal, tmp_path):
    journal.change_class("normal", "dog")
    journal.change_class("rename", "dog", "  big   dog ")
    expected = Classes(("cat", "big dog"), "big dog"), {"1": CAT, "2": Mark("big dog"), "3": Mark(None, "skip")}
    assert Journal(tmp_path, None).labels() == journal.labels() == expected
    assert is_vacant(tmp_path)  # So that a classifier can be saved there.


def test_a_change_that_cannot_be_written_is_not_made(journal, tmp_path):
    before = journal.labels()
    (tmp_path / JOURNAL).unlink()
    (tmp_path / JOURNAL).mkdir()
    with pytest.raises(InputError):
        journal.mark({"1": DOG})
    assert journal.labels() == before


@pytest.mark.parametrize(
    ("change", "names", "labels"),
    [
        (lambda journal: journal.change_class("rename", "cat", "Cat"), ("Cat", "dog"), ["Cat", "dog", None]),
        (lambda journal: journal.change_class("merge", "cat", "dog"), ("dog",), ["dog", "dog", None]),
        (lambda journal: journal.change_class("remove", "cat"), ("dog",), ["dog", None]),
        (lambda journal: journal.change_class("add", "fox"), ("cat", "dog", "fox"), ["cat", "dog", None]),
        (lambda journal: journal.mark({"1": None, "3": CAT}), ("cat", "dog"), ["dog", "cat"]),
    ],
)
def test_every_change_can_be_undone(journal, change, names, labels):
    before, ticket = journal.labels(), change(journal)
    classes, marks = journal.labels()
    assert (classes.names, [mark.label for mark in marks.values()]) == (names, labels)
    journal.undo(ticket)
    assert journal.labels() == before


def test_an_undo_leaves_what_another_tab_has_done_since(journal):
    labelling, adding = journal.mark({"4": CAT, "5": CAT}), journal.change_class("add", "fox")
    journal.mark({"5": DOG})
    journal.change_class("rename", "fox", "wolf")
    journal.undo(labelling)
    assert "4" not in journal.labels()[1] and journal.labels()[1]["5"] == DOG
    with pytest.raises(InputError, match="changed since"):
        journal.undo(adding)
    with pytest.raises(InputError, match="no class 'fox'"):
        journal.mark({"6": Mark("fox")})


@pytest.mark.parametrize("name", ["", " \u200b", "CAT", "nan", "x" * 101])
def test_a_name_that_a_fit_would_refuse_is_refused_at_once(journal, name):
    with pytest.raises(InputError):
        journal.change_class("add", name)


def test_a_label_that_changes_back_during_a_save_is_kept(classifier, tmp_path):
    journal, image = Journal(tmp_path, model := classifier.model_), ids_of(model)[0]
    journal.mark({image: Mark("upright")})
    being_saved = model.replace(examples=(model.examples[0]._replace(label="upright"), *model.examples[1:]))
    journal.mark({image: Mark("flat")})
    journal.settle(being_saved)
    assert Journal(tmp_path, being_saved).labels()[1][image] == Mark("flat")
    journal.settle(model)
    assert image not in (tmp_path / JOURNAL).read_text()


def test_it_follows_what_another_command_has_done_to_the_classes(saved, tmp_path):
    classifier = Classifier.load(saved)
    Journal(tmp_path, classifier.model_).change_class("add", "empty")
    classifier.classes_ = ["level", "upright"]
    assert Journal(tmp_path, classifier.model_).labels()[0].names == ("upright", "empty", "level")


def test_a_damaged_journal_is_refused(tmp_path):
    (tmp_path / JOURNAL).write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        Journal(tmp_path, None)
