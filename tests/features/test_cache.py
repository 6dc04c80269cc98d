"""The cache of features, on a full disk and after damage."""

import contextlib
import os
import shutil
import sqlite3

import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier
from ifr_jax.features.cache import Block, FeatureCache
from ifr_jax.features.decoding import as_keys, content_hash
from ifr_jax.methods import IFR, NCC
from tests.drawings import bar
from tests.samples import OneLayer


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    """So that a few features fill many."""
    monkeypatch.setattr("ifr_jax.features.cache._PAGE_BYTES", 1024)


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
        database.execute("UPDATE blocks SET data = zeroblob(length(data)) WHERE id = 2")
    database.close()


def change_the_keys(path):
    with sqlite3.connect(path) as database:
        database.execute("UPDATE blocks SET keys = substr(keys, 2) WHERE id = 2")
    database.close()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: os.truncate(path, 50),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: os.truncate(path, path.stat().st_size - 20),
        change_a_value,
        change_the_keys,
    ],
)
def test_a_damaged_cache_is_filled_again(run, embedded, tmp_path, caplog, damage):
    methods = {"ncc": NCC(), "ifr": IFR(num_steps=0)}  # Between them they read both small kinds of entry.
    whole = run(methods, protocol="6way2shot")
    damage(*(tmp_path / "cache" / "features").iterdir())
    embedded.clear()
    assert run(methods, protocol="6way2shot") == whole
    assert len(embedded) == 36 and "is damaged" in caplog.text


def test_the_cache_follows_content_not_names(run, shapes, embedded, tmp_path):
    everything = {"protocol": "6way2shot", "num_episodes": 1}
    first = run(**everything)
    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert run(datasets=moved, **everything).episodes[0].images == first.episodes[0].images
    assert embedded.total() == 36
    Image.new("RGB", (4, 4), "red").save(shapes / "class0" / "0.png")
    run(**everything)
    assert embedded.total() == 37
    run(backbone=OneLayer(image_size=24), **everything)
    assert embedded.total() == 73
    run(backbone=OneLayer(seed=1), **everything)
    assert embedded.total() == 109


def test_a_cache_that_cannot_be_written_does_not_stop_a_fit(vit, tmp_path, monkeypatch, caplog, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IFR_JAX_CACHE", str(tmp_path / "file/cache"))
    assert Classifier("ncc", vit).fit([bar("flat", 1), bar("upright", 1)], [0, 1]).predict(
        [bar("upright")]
    ).tolist() == [1]
    assert "Features are not kept for next time" in caplog.text + capsys.readouterr().err


def fill(folder, fingerprint, keys):
    with contextlib.closing(FeatureCache(folder, fingerprint * 32)) as cache:
        cache.add(Block("kind", keys_of([key]), np.zeros((1, 100_000), np.uint8)) for key in keys)


def keys_of(numbers):
    return as_keys(b"".join(content_hash(bytes(number)) for number in numbers))


def test_rows_are_found_in_any_order_whoever_added_them(tmp_path):
    rng, keys = np.random.default_rng(0), keys_of(range(1000))
    rows, is_added = np.zeros((1000, 2000), np.uint8), np.zeros(1000, bool)
    caches = [FeatureCache(tmp_path, "a" * 32) for _ in range(2)]
    for turn, size in enumerate([300, 1, 2, 40, 5, 1, 600, 3]):
        some = rng.choice(1000, size, replace=False)
        rows[some], is_added[some] = rng.integers(0, 256, (size, 2000)), True
        caches[turn % 2].add([Block("kind", keys[some], rows[some]), Block("other", keys[some], 0 * rows[some])])
        asked = rng.choice(np.flatnonzero(is_added), 500)
        assert (caches[0].holds("kind", keys) == is_added).all() and caches[0].rows("kind", keys) is None
        assert (caches[0].rows("kind", keys[asked]) == rows[asked]).all()
    for cache in caches:
        cache.close()


def test_the_oldest_goes_once_the_limit_is_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("IFR_JAX_CACHE_GB", "0.001")
    (tmp_path / "features").mkdir()
    (mine := tmp_path / "features/mine.sqlite").write_bytes(bytes(2_000_000))
    fill(tmp_path, "a", range(4))
    fill(tmp_path, "b", range(4))
    assert len(list(tmp_path.glob("features/v*"))) == 2
    fill(tmp_path, "b", range(4, 14))
    (kept,) = tmp_path.glob("features/v*")
    assert 800_000 < kept.stat().st_size <= 1_000_000 and mine.exists()
    with contextlib.closing(FeatureCache(tmp_path, "b" * 32)) as cache:
        assert cache.holds("kind", keys_of(range(14))).tolist() == [False] * 5 + [True] * 9


def test_a_command_goes_on_when_another_evicts_its_file(tmp_path, monkeypatch):
    with contextlib.closing(FeatureCache(tmp_path, "a" * 32)) as cache:
        monkeypatch.setenv("IFR_JAX_CACHE_GB", "0")
        fill(tmp_path, "b", [0])
        cache.repairing(lambda: cache.write([("kind", b"key", b"data")]))
        assert cache.read("kind", [b"key"]) == [b"data"]


def test_only_its_owner_can_read_it_and_files_with_thumbnails_go(tmp_path):
    (tmp_path / "cache/features").mkdir(parents=True)
    (tmp_path / f"cache/features/v3-{'a' * 32}.sqlite").write_text("thumbnails")
    fill(tmp_path / "cache", "b", [0])
    paths = [tmp_path / "cache", *tmp_path.glob("cache/**/*")]
    assert [path.stat().st_mode & 0o777 for path in paths] == [0o700, 0o700, 0o600]
