"""A work folder after interruptions, damage, edits and additions."""

import errno
import gzip
import json
import logging
import os
import shutil

import jax
import pytest
from flax import serialization, struct
from PIL import Image

from ifr_jax.evaluation import experiment, resuming, runner
from ifr_jax.evaluation.scoring import Program
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.methods import NCC, PADDLE, URL
from ifr_jax.reporting.report import as_markdown, compose
from ifr_jax.reporting.sections import merge
from tests.samples import OneLayer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def adapted(monkeypatch, change_policy):
    """Counts the episodes that run, and interrupts the run at the count in `stop_at`."""

    class Counter:
        count, stop_at = 0, None

    original = Program.__call__

    def counting(self, method, table, episodes, seeds):
        if Counter.count == Counter.stop_at:
            raise KeyboardInterrupt
        Counter.count += len(episodes)
        return original(self, method, table, episodes, seeds)

    change_policy(light_episodes_per_batch=1)
    monkeypatch.setattr(runner, "num_threads", lambda: 1)
    monkeypatch.setattr(Program, "__call__", counting)
    monkeypatch.setattr(resuming, "_MAX_SHARE_UNSTORED", 0)
    return Counter


def interrupt(run, adapted, out, after, **options):
    adapted.count, adapted.stop_at = 0, after
    with pytest.raises(KeyboardInterrupt):
        run(workdir=out, **options)
    adapted.count, adapted.stop_at = 0, None


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_only_what_is_missing_runs_again(run, adapted, out):
    unbroken = run()
    interrupt(run, adapted, out, after=3)
    assert read_runs(out)[0].results == unbroken.episodes[:3]
    assert run(workdir=out) == unbroken
    assert adapted.count == 1
    assert run(workdir=out, trained_on="shapes").episodes == unbroken.episodes
    assert adapted.count == 1
    assert len(files(out)) == 4
    assert read_runs(out)[0].experiment["config"]["trained_on"] == ["shapes"]


@pytest.mark.parametrize("pattern", ["episodes.csv", "summary.json", "parts/*", "**/*.*"])
def test_truncated_files_of_a_finished_run_are_restored(run, out, pattern):
    run(workdir=out)
    whole = {name: (out / name).read_bytes() for name in ("episodes.csv", "summary.json")}
    for path in out.glob(pattern):
        os.truncate(path, path.stat().st_size // 2)
    run(workdir=out, overwrite=pattern != "parts/*")
    assert {name: (out / name).read_bytes() for name in whole} == whole


@pytest.mark.parametrize("finished", [False, True])
def test_a_workdir_keeps_its_experiment(run, adapted, shapes, out, finished):
    run(workdir=out) if finished else interrupt(run, adapted, out, after=2)
    stored = files(out)
    with pytest.raises(ValueError, match="different seed, protocol"):
        run(workdir=out, protocol="2way1shot", seed=1)
    with pytest.raises(ValueError, match="different methods"):
        run({"ncc": URL()}, workdir=out)
    with pytest.raises(ValueError, match="different queries"):
        run(workdir=out, queries="half")
    with pytest.raises(ValueError, match="different backbone"):
        run(workdir=out, backbone=OneLayer(seed=1))
    for path in shapes.glob("*/0.png"):
        Image.new("RGB", (4, 4), "red").save(path)
    with pytest.raises(ValueError, match="different images of shapes"):
        run(workdir=out)
    (shapes / "class0" / "0.png").unlink()
    with pytest.raises(ValueError, match="different datasets"):
        run(workdir=out)
    assert files(out) == stored


def test_a_run_continues_with_its_data_in_another_place(run, adapted, shapes, out, tmp_path):
    interrupt(run, adapted, out, after=3)
    run(datasets=shutil.copytree(shapes, tmp_path / "mounted" / "shapes"), workdir=out)
    assert adapted.count == 1


def test_a_folder_with_no_result_yet_takes_another_experiment(run, adapted, out):
    interrupt(run, adapted, out, after=0)
    assert run(workdir=out, seed=1).episodes == read_runs(out)[0].results


def test_files_of_another_program_or_release_are_left_alone(run, out):
    out.mkdir()
    (out / "episodes.csv").write_text("mine")
    with pytest.raises(ValueError, match="which ifr did not write"):
        run(workdir=out)
    (out / "parts").mkdir()
    (out / "parts" / "1-0-000000.json.gz").write_bytes(gzip.compress(json.dumps({"format_version": 6}).encode()))
    with pytest.raises(ValueError, match="format version 6, not 5; upgrade"):
        run(workdir=out)
    assert (out / "episodes.csv").read_text() == "mine"


def test_a_folder_copied_without_its_parts_is_read_from_its_table(run, shapes, out):
    evaluation = run(datasets=shapes.rename(shapes.with_name("-x")), workdir=out)
    shutil.rmtree(out / "parts")
    assert read_runs(out)[0].results == [episode._replace(images=None) for episode in evaluation.episodes]
    os.truncate(out / "episodes.csv", (out / "episodes.csv").stat().st_size - 2)
    with pytest.raises(ValueError, match="cut short"):
        read_runs(out)


@pytest.mark.parametrize("writes", [0, 3, 6, 7, 9, 10])
def test_a_full_disk_loses_nothing_stored(run, adapted, out, monkeypatch, writes):
    """The writes are an empty part, one for each episode, an empty one, two files with receipts, and the merge."""
    unbroken, allowed = run(), iter(range(writes))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(ValueError, match=r"No space left on device"):
            run(workdir=out)
    adapted.count = 0
    assert run(workdir=out) == unbroken
    assert adapted.count == {0: 4, 3: 2}.get(writes, 0)


def test_a_truncated_part_is_done_again(run, adapted, out, caplog):
    unbroken = run()
    for kept in (0, 5, 200, -1):
        interrupt(run, adapted, out / str(kept), after=3)
        last = max((out / str(kept) / "parts").iterdir())
        last.write_bytes(last.read_bytes()[:kept])
        caplog.clear()
        assert run(workdir=out / str(kept)) == unbroken
        assert adapted.count == 2
        assert caplog.text.count("is damaged") == 1 and not last.exists()


def test_a_workdir_keeps_its_pooling_and_reports_do_not_mix_the_two(run, vit, tmp_path):
    first = run(backbone=vit, pooling="mean", workdir=tmp_path / "vit/mean")
    assert run(backbone=vit, workdir=tmp_path / "vit/mean") == first
    with pytest.raises(ValueError, match="holds results with different pooling"):
        run(backbone=vit, pooling="embedding", workdir=tmp_path / "vit/mean")
    run(backbone=vit, workdir=tmp_path / "vit/embedding")
    assert len(merge(read_runs(tmp_path / "vit"))) == 2
    resumed = run(backbone=vit.with_pooling("mean"), workdir=tmp_path / "vit/embedding")
    assert resumed.summary["config"]["pooling"] == "embedding"


def test_pooling_sets_nothing_apart_where_the_embedding_is_the_mean(run, tmp_path):
    for pooling in ("mean", "embedding"):
        run(pooling=pooling, workdir=tmp_path / "runs" / pooling)
    assert len(merge(read_runs(tmp_path / "runs"))) == 1


def test_a_method_is_added_to_a_work_folder(run, tmp_path, calls):
    run("ncc,url,simpleshot", steps=1, workdir=tmp_path / "whole")
    run("ncc,url", steps=1, workdir=tmp_path / "begun")
    for named in ("simpleshot", "ncc,url,simpleshot", "simpleshot,ncc"):
        calls.clear()
        run(named, steps=1, workdir=(out := shutil.copytree(tmp_path / "begun", tmp_path / named)))
        assert {type(method).__name__ for method in calls} == {"SimpleShot"}
        for name in ("episodes.csv", "summary.json"):
            assert (out / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert "simpleshot - url" in as_markdown(compose(merge(read_runs(out)), None))
    with pytest.raises(ValueError, match="different methods"):
        run({"url": URL(learning_rate=0.5)}, steps=1, workdir=out)


def test_results_without_their_parts_are_not_overwritten(run, tmp_path):
    run("ncc", workdir=tmp_path / "out")
    shutil.rmtree(tmp_path / "out" / "parts")
    with pytest.raises(ValueError, match="results of ncc would be overwritten"):
        run("url", workdir=tmp_path / "out")


def test_predictions_can_be_asked_for_later_and_then_stay(run, tmp_path, calls, caplog):
    before = run("ncc,url", workdir=tmp_path / "out")
    assert not before.predictions and not (tmp_path / "out" / "predictions.csv").exists()
    after = run("ncc", keep_predictions=True, workdir=tmp_path / "out")
    assert after.episodes == before.episodes and {row.method for row in after.predictions} == {"ncc"}
    assert "No predictions were kept of url" in caplog.text
    assert run("ncc", workdir=tmp_path / "out").predictions == after.predictions
    calls.clear()
    assert run("ncc", keep_predictions=True, workdir=tmp_path / "out").predictions == after.predictions
    assert not calls


def test_an_unfinished_method_is_kept_for_later(run, adapted, out, caplog):
    interrupt(run, adapted, out, after=2, methods="url")
    assert list(run("ncc", workdir=out).summary["config"]["methods"]) == ["ncc"]
    assert "url are unfinished" in caplog.text
    adapted.count = 0
    assert list(run("url", workdir=out).summary["config"]["methods"]) == ["url", "ncc"]
    assert adapted.count == 2


def test_a_finished_run_stays_finished_when_a_revision_changes_a_default(run, calls, out, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(PADDLE, "revision", 1)
        first = run({"paddle": PADDLE(prior_weight=1.0)}, workdir=out)
    calls.clear()
    assert run("paddle", workdir=out) == first and not calls
    with pytest.raises(ValueError, match="different methods"):
        run({"paddle": PADDLE(prior_weight=0.5)}, workdir=out)


def test_finished_results_of_another_revision_are_kept_and_never_added_to(run, calls, out, monkeypatch, caplog):
    first = run("url", workdir=out)
    monkeypatch.setattr(URL, "revision", 2)
    calls.clear()
    assert run("url", workdir=out) == first and not calls
    assert "results of url are of another revision" in caplog.text

    added = run("url,ncc", workdir=out)
    assert {type(method) for method in calls} == {NCC}
    assert added.summary["config"]["methods"]["url"]["revision"] == 1
    with pytest.raises(ValueError, match="another revision of url"):
        run("url", keep_predictions=True, workdir=out)
    with pytest.raises(ValueError, match="different methods"):
        run({"url": URL(learning_rate=0.5)}, workdir=out)
    assert run("url", workdir=out / "new").summary["config"]["methods"]["url"]["revision"] == 2


@pytest.mark.parametrize("per_dataset", [None, {"shapes": {"url": URL(learning_rate=0.5)}}])
def test_an_unfinished_run_never_mixes_two_revisions(run, adapted, out, monkeypatch, per_dataset):
    interrupt(run, adapted, out, after=2, methods="url", per_dataset=per_dataset)
    stored = files(out)
    monkeypatch.setattr(URL, "revision", 2)
    with pytest.raises(ValueError, match=r"another revision of url.*choose a new workdir"):
        run("url", per_dataset=per_dataset, workdir=out)
    assert files(out) == stored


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


@pytest.mark.parametrize(("name", "value"), [("_library_hash", lambda: "edited"), ("_COMPILERS", ("jax",))])
def test_code_that_cannot_be_compared_must_give_the_stored_results(run, out, monkeypatch, name, value):
    first = run(mine(lambda logits: 2 * logits) | {"ncc": NCC()}, workdir=out)
    monkeypatch.setattr(experiment, name, value)
    with pytest.raises(ValueError, match="different code for mine"):
        run(mine(lambda logits: -logits) | {"ncc": NCC()}, workdir=out)
    assert run(mine(lambda logits: logits) | {"ncc": NCC()}, workdir=out).episodes == first.episodes


def test_an_edit_is_noticed_after_a_run_that_left_the_method_out(run, out):
    run(mine(abs), workdir=out)
    run("ncc", workdir=out)
    with pytest.raises(ValueError, match="different code for mine"):
        run(mine(lambda logits: -logits), workdir=out)
