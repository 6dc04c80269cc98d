"""Stored results never pass for those of code that has been edited since."""

import logging

import jax
import pytest
from flax import serialization, struct

from ifr_jax.evaluation import experiment
from ifr_jax.methods import NCC, URL


def mine(finish):
    """Returns a method whose name and fields are always the same."""

    class Mine(NCC):
        def _predict(self, learned, features):
            return finish(super()._predict(learned, features))

    return {"mine": Mine()}


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


def test_a_class_never_gets_the_program_of_another_with_the_same_fields():
    first, second = (mine(finish)["mine"] for finish in (abs, abs))
    assert jax.tree.structure(first) != jax.tree.structure(second)
    assert jax.tree.structure(first) == jax.tree.structure(type(first)())


def test_a_method_is_still_what_flax_takes_for_its_dataclass():
    @struct.dataclass
    class Mine(URL):
        pass

    stored = serialization.to_bytes(Mine(learning_rate=0.5))
    assert serialization.from_bytes(Mine(num_steps=3), stored) == Mine(learning_rate=0.5, num_steps=3)


def test_an_edit_is_refused_unless_it_computes_the_same(run, tmp_path, caplog):
    first = run(mine(lambda logits: 2 * logits), workdir=tmp_path / "out")
    assert not warnings_in(caplog)
    with pytest.raises(ValueError, match="holds results of different code for mine; choose another workdir"):
        run(mine(lambda logits: -2 * logits), workdir=tmp_path / "out")
    assert run(mine(lambda renamed: 2 * renamed), workdir=tmp_path / "out") == first
    (warning,) = warnings_in(caplog)
    assert warning.startswith("Nothing runs, since every result is stored already")


def test_an_edit_of_one_datasets_method_is_refused(run, tmp_path):
    run({"mine": NCC()}, per_dataset={"shapes": mine(abs)}, workdir=tmp_path / "out")
    with pytest.raises(ValueError, match="different code for mine"):
        run({"mine": NCC()}, per_dataset={"shapes": mine(lambda logits: -logits)}, workdir=tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "value", "unknown"), [("_library_hash", lambda: "edited", "mine, ncc"), ("_COMPILERS", ("jax",), "mine")]
)
def test_results_are_kept_with_a_warning_if_code_cannot_be_compared(
    run, tmp_path, monkeypatch, caplog, name, value, unknown
):
    first = run(mine(abs) | {"ncc": NCC()}, workdir=tmp_path / "out")
    monkeypatch.setattr(experiment, name, value)
    assert run(mine(lambda logits: logits) | {"ncc": NCC()}, workdir=tmp_path / "out") == first
    assert warnings_in(caplog)[0].startswith(f"The code of {unknown} cannot be compared")
