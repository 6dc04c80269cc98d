"""A work folder and the cache, after interruptions and damage."""

import errno
import gzip
import json
import os
import shutil
import sqlite3

import pytest
from PIL import Image

from ifr_jax.evaluation import resuming, runner
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.features.cache import FeatureCache
from ifr_jax.methods import IFR, NCC, URL
from tests.samples import OneLayer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def adapted(monkeypatch):
    """Counts the episodes that run, and interrupts the run at the count in `stop_at`."""

    class Counter:
        count, stop_at = 0, None

    original = runner.Program.__call__

    def counting(self, table, episodes, seeds):
        if Counter.count == Counter.stop_at:
            raise KeyboardInterrupt
        Counter.count += len(episodes)
        return original(self, table, episodes, seeds)

    monkeypatch.setattr(runner, "num_threads", lambda: 1)
    monkeypatch.setattr(runner.Program, "__call__", counting)
    monkeypatch.setattr(resuming, "_MAX_SHARE_UNSTORED", 0)
    return Counter


def interrupt(run, adapted, out, after):
    adapted.count, adapted.stop_at = 0, after
    with pytest.raises(KeyboardInterrupt):
        run(workdir=out)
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
    assert len(files(out)) == 3
    assert read_runs(out)[0].experiment["config"]["trained_on"] == ["shapes"]


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_a_truncated_part_is_done_again(run, adapted, out, caplog, kept):
    unbroken = run()
    interrupt(run, adapted, out, after=3)
    last = max((out / "parts").iterdir())
    last.write_bytes(last.read_bytes()[:kept])
    assert run(workdir=out) == unbroken
    assert adapted.count == 2
    assert caplog.text.count("is damaged") == 1 and not last.exists()


@pytest.mark.parametrize("pattern", ["episodes.csv", "summary.json", "parts/*", "**/*.*"])
def test_truncated_files_of_a_finished_run_are_restored(run, out, pattern):
    run(workdir=out)
    whole = {name: (out / name).read_bytes() for name in ("episodes.csv", "summary.json")}
    for path in out.glob(pattern):
        os.truncate(path, path.stat().st_size // 2)
    run(workdir=out)
    assert {name: (out / name).read_bytes() for name in whole} == whole


@pytest.mark.parametrize("finished", [False, True])
def test_a_workdir_keeps_its_experiment(run, adapted, shapes, out, finished):
    run(workdir=out) if finished else interrupt(run, adapted, out, after=2)
    stored = files(out)
    with pytest.raises(ValueError, match="different protocol, seed"):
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
    with pytest.raises(ValueError, match="results that this version cannot read"):
        run(workdir=out)
    (out / "parts").mkdir()
    (out / "parts" / "1.json.gz").write_bytes(gzip.compress(json.dumps({"format_version": 5}).encode()))
    with pytest.raises(ValueError, match="format version 5, not 4; upgrade"):
        run(workdir=out)
    assert (out / "episodes.csv").read_text() == "mine"


def test_a_folder_copied_without_its_parts_is_read_from_its_table(run, shapes, out):
    evaluation = run(datasets=shapes.rename(shapes.with_name("-x")), workdir=out)
    shutil.rmtree(out / "parts")
    assert read_runs(out)[0].results == [episode._replace(images=None) for episode in evaluation.episodes]
    os.truncate(out / "episodes.csv", (out / "episodes.csv").stat().st_size - 2)
    with pytest.raises(ValueError, match="cut short"):
        read_runs(out)


@pytest.mark.parametrize("writes", [0, 3, 6, 7, 8])
def test_a_full_disk_loses_nothing_stored(run, adapted, out, monkeypatch, writes):
    """The writes are an empty part, a part for each episode, another empty one, both files, and the merged part."""
    unbroken, allowed = run(), iter(range(writes))

    def fsync(descriptor):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(ValueError, match=r"No space left on device\). Results stored so far are kept"):
            run(workdir=out)
    adapted.count = 0
    assert run(workdir=out) == unbroken
    assert adapted.count == {0: 4, 3: 2}.get(writes, 0)


def test_a_full_cache_disk_keeps_its_features(run, embedded, monkeypatch):
    run(num_episodes=1)
    kept, opened = set(embedded), FeatureCache._open

    def open_full(cache):
        opened(cache)
        cache._database.execute("PRAGMA max_page_count = 1")  # No more than it has now.

    with monkeypatch.context() as patch:
        patch.setattr(FeatureCache, "_open", open_full)
        with pytest.raises(ValueError, match=r"disk is full\); free some space"):
            run(protocol="6way2shot")
    embedded.clear()
    run(protocol="6way2shot")
    assert embedded and not kept & set(embedded)


def change_a_value(path):
    with sqlite3.connect(path) as database:
        third = "SELECT rowid FROM features WHERE length(data) > 0 ORDER BY rowid LIMIT 1 OFFSET 2"
        database.execute(f"UPDATE features SET data = zeroblob(length(data)) WHERE rowid = ({third})")
    database.close()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 50),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, path.stat().st_size - 20),
        change_a_value,
    ],
)
def test_a_damaged_cache_is_filled_again(run, embedded, tmp_path, caplog, damage):
    methods = {"ncc": NCC(), "ifr": IFR(num_steps=0)}  # Between them they read both small kinds of entry.
    whole = run(methods, protocol="6way2shot")
    damage(*(tmp_path / "cache" / "features").iterdir())
    embedded.clear()
    assert run(methods, protocol="6way2shot") == whole
    assert len(embedded) == 36 and "is damaged" in caplog.text
