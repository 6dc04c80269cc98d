"""Each image is read, decoded and embedded once, for the evaluator, the classifier and the pictures alike."""

import collections
import contextlib
import functools
import itertools
import multiprocessing
import os
import tempfile

import chex
import jax
import numpy as np
import pytest
from PIL import Image

from ifr_jax import Classifier, draw_token_weights
from ifr_jax.backbones.joint import join
from ifr_jax.core.outputs import IMAGES, MOMENTS, POOLED
from ifr_jax.data.sampler import Sampler
from ifr_jax.data.sources import open_dataset
from ifr_jax.features import decoding, workers
from ifr_jax.features.cache import FeatureCache, Request
from ifr_jax.features.decoding import DatasetSources, Source
from ifr_jax.features.embedder import Embedder
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import IFR, NCC
from ifr_jax.storage import files
from tests.drawings import bar
from tests.records import write_records

EVERY_IMAGE = {"protocol": "6way2shot", "num_episodes": 2}


ARRAYS = ([bar(kind, seed) for seed in (1, 2) for kind in ("flat", "upright")], [0, 1, 0, 1])


@pytest.fixture(autouse=True)
def settled_files(monkeypatch):
    """A file that has only just been written gets no stamp."""
    monkeypatch.setattr(files, "_FINE_TICK", 0)
    monkeypatch.setattr(files, "_COARSE_TICK", 0)


@pytest.fixture(autouse=True)
def one_probed_image(monkeypatch):
    """The few images that are probed for their depth are read once more."""
    monkeypatch.setattr(decoding, "_MAX_PROBED", 1)


def counted(monkeypatch, owner, name, key):
    counts, original = collections.Counter(), getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: counts.update([key(*given)]) or original(*given))
    return counts


@pytest.fixture
def read(monkeypatch):
    return counted(monkeypatch, files, "read_or_refuse", str)


@pytest.fixture
def decoded(monkeypatch):
    return counted(monkeypatch, decoding, "decode", lambda content, name, *_: name)


def test_an_image_is_read_and_decoded_once_for_itself_and_its_views(run, read, decoded, embedded, monkeypatch):
    monkeypatch.setattr(IFR, "specialize", NCC.specialize)
    run({"ncc": NCC(), "ifr": IFR(num_steps=0, num_views=2, augmentations=("flip",))}, **EVERY_IMAGE)
    assert len(read) == len(decoded) == 36 and len({view for _, view in embedded}) == 3
    assert read.total() == 36 + 1 and set(decoded.values()) == set(embedded.values()) == {1}


def test_pixels_travel_as_bytes(run, monkeypatch):
    types = counted(monkeypatch, Embedder, "__call__", lambda self, pixels, *rest: pixels[0].dtype)
    run()
    assert set(types) == {np.dtype(np.uint8)}


def test_an_episode_is_drawn_once(run, monkeypatch):
    drawn = counted(monkeypatch, Sampler, "__call__", lambda self, index: index)
    run({"ncc": NCC(), "ifr": IFR(num_steps=2)})
    assert drawn == dict.fromkeys(range(4), 1)


@pytest.mark.parametrize(("workdir", "num_probed"), [("first", 0), ("second", 1)])
def test_a_later_run_reads_only_the_images_whose_levels_it_measures(run, read, tmp_path, workdir, num_probed):
    first = run(num_episodes=1, workdir=tmp_path / "first")
    assert read.total() == 36 + 1  # Half of them only to check that they are images.
    read.clear()
    assert run(num_episodes=1, workdir=tmp_path / workdir) == first
    assert read.total() == num_probed


def test_a_file_that_changed_but_kept_its_size_and_date_is_read_again(run, shapes, read, embedded):
    path = shapes / "class0" / "0.png"
    Image.new("RGB", (4, 4), "red").save(path, "BMP")
    first, before = run(**EVERY_IMAGE), path.stat()
    Image.new("RGB", (4, 4), "blue").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    read.clear()
    assert run(**EVERY_IMAGE).episodes[0].images != first.episodes[0].images
    assert list(read) == [str(path)] and embedded.total() == 37


def test_records_are_known_by_their_file_and_their_place(tmp_path):
    def keys(source=""):
        return decoding.stamp_keys(DatasetSources(open_dataset(f"{folder}{source}")), np.arange(6))

    folder = write_records(tmp_path / "records", {"a": 3, "b": 3})
    before = keys()
    assert len(np.unique([*before, *keys("@jpeg=90")], axis=0)) == 12 and (keys() == before).all()
    (folder / "1.tfrecords").write_bytes((folder / "0.tfrecords").read_bytes())
    assert (keys() == before).all(axis=1).tolist() == [True] * 3 + [False] * 3


def test_a_file_that_could_change_again_within_the_clocks_tick_has_no_stamp(shapes, monkeypatch):
    assert files.stamp(shapes / "class0" / "0.png")
    monkeypatch.setattr(files, "_FINE_TICK", 10**12)
    monkeypatch.setattr(files, "_COARSE_TICK", 10**12)
    assert files.stamp(shapes / "class0" / "0.png") is None


def test_an_unused_file_that_is_no_image_is_refused_before_any_is_embedded(run, shapes, embedded):
    refused = 0
    for path in sorted(shapes.glob("*/0.png")):
        content = path.read_bytes()
        path.write_text("not an image")
        with pytest.raises(ValueError, match=f"{path.parent.name}/0.png"):
            run(num_episodes=1)
        path.write_bytes(content)
        refused += not embedded
        embedded.clear()
    assert refused >= 3  # The episode has three of the six classes.


@pytest.fixture
def with_workers(monkeypatch, change_policy):
    def start():
        change_policy(decodes_in_workers=True)
        monkeypatch.setattr(workers, "_MIN_IMAGES", 1)
        monkeypatch.setattr(workers, "num_readers", lambda: 2)

    return start


@pytest.mark.slow
def test_workers_read_and_decode_as_this_process_does(run, shapes, tmp_path, monkeypatch, with_workers, read):
    monkeypatch.setattr(tempfile, "tempdir", str(scratch := tmp_path / "scratch"))
    scratch.mkdir()
    expected = run(**EVERY_IMAGE)
    with_workers()
    read.clear()
    monkeypatch.delattr(decoding, "decode")
    assert run(cache_dir=tmp_path / "other", **EVERY_IMAGE) == expected
    assert read.total() == 1  # For its levels.
    monkeypatch.chdir(shapes.parent)  # The workers have started elsewhere.
    assert run(datasets=shapes.name, cache_dir=tmp_path / "third", **EVERY_IMAGE).episodes == expected.episodes
    os.truncate(shapes / "class3" / "1.png", 60)
    with pytest.raises(ValueError, match=r"^Cannot read image .*class3/1\.png [^\n]*$"):
        run(cache_dir=tmp_path / "other", **EVERY_IMAGE)
    assert not list(scratch.iterdir())


@pytest.mark.slow
def test_workers_serve_records_and_images_in_memory(real_data, vit, tmp_path, monkeypatch, with_workers):
    def embedded(source, count):
        with contextlib.closing(FeatureCache(tmp_path / str(next(turns)), "a")) as cache:
            store, images = FeatureStore("images", source, count, embedder, cache), np.arange(count)
            store.embed([Request(POOLED, images[::2]), Request(IMAGES, images)])
            return store.hashes.contents, store.read(images[::2], POOLED)

    embedder, turns = Embedder(join([vit, vit.exact(16)])), itertools.count()
    deep = [Source("deep", functools.partial(np.full, (4, 4, 1), 999 * n, np.uint16)) for n in range(3)]
    cases = (DatasetSources(open_dataset(str(real_data / "records_sample"))), 40), (deep.__getitem__, 3)
    expected = [embedded(*case) for case in cases]
    with_workers()
    monkeypatch.delattr(decoding, "decode")
    np.testing.assert_equal([embedded(*case) for case in cases], expected)


def test_a_daemon_process_decodes_by_itself(with_workers, monkeypatch):
    with_workers()
    assert workers.num_workers(10, 10**9) == 2
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert workers.num_workers(10, 10**9) == 0


@pytest.mark.parametrize("method", ["pyramid", IFR(alpha=0.5, init_scale=1.0, num_steps=1, augmentations=("flip",))])
def test_fitting_a_second_time_embeds_and_decodes_nothing(method, bars, vit, embedded, decoded):
    first = Classifier(method, vit).fit(bars)
    assert set(embedded.values()) == {1} and len(decoded) == 10
    assert set(decoded.values()) == {2}  # Once for the image, and once for its views.
    embedded.clear()
    decoded.clear()
    second = Classifier(method, vit).fit(bars)
    assert not embedded and not decoded
    chex.assert_trees_all_equal(jax.tree.leaves(second.model_), jax.tree.leaves(first.model_))


def test_what_a_prediction_embedded_is_not_embedded_again(vit, embedded):
    classifier, images = Classifier("ncc", vit).fit(*ARRAYS), [bar("flat", seed) for seed in range(3, 9)]
    embedded.clear()
    classifier.predict_proba(images)
    assert embedded.total() == 6
    classifier.score_samples(images)
    classifier.partial_fit(images, [0] * 6)
    assert embedded.total() == 6


def test_one_more_class_compiles_nothing(vit, caplog):
    images = np.random.default_rng(0).integers(0, 256, (25, 16, 16, 3), np.uint8)
    Classifier(backbone=vit).fit(images[:15], np.arange(15) // 5)
    with jax.log_compiles():
        classifiers = [Classifier(backbone=vit).fit(images[:n], np.arange(n) // 5) for n in (20, 25)]
    assert "Compiling" not in caplog.text
    assert [own.model_.held_out.shape for own in classifiers] == [(20, 4), (25, 5)]
    assert classifiers[1].predict_proba(images).shape == (25, 5)


def test_only_new_arrays_are_embedded(vit, embedded):
    Classifier("ncc", vit).fit(*ARRAYS)
    Classifier("ncc", vit).fit([*ARRAYS[0][:3], bar("upright", 3)], ARRAYS[1])
    assert embedded.total() == 5
    blank = [np.zeros(shape, np.uint8) for shape in ((2, 8), (8, 2))]
    assert len({decoding.content_hash(Image.fromarray(pixels)) for pixels in blank}) == 2


def test_what_one_command_embedded_serves_the_others(run, bars, vit, embedded):
    Classifier("fewture", vit).fit(bars)
    embedded.clear()
    run("ncc,fewture", bars, backbone=vit, protocol="2way2shot")
    draw_token_weights(bars, backbone=vit, shots=1)
    assert not embedded


def test_only_a_method_that_specialises_pays_for_it(run, monkeypatch):
    readouts, original = [], FeatureStore.rows
    monkeypatch.setattr(FeatureStore, "rows", lambda *given: readouts.append(given[2].readout) or original(*given))
    run("ncc")
    assert readouts and MOMENTS not in readouts


def test_a_model_is_a_pytree_with_a_pure_function_and_keeps_its_support(classifier, saved, bars):
    model, loaded = classifier.model_, Classifier.load(saved).model_
    pixels = np.stack([model.backbone.preprocessing.resize(Image.open(p).convert("RGB")) for p in bars.glob("*/0.png")])
    np.testing.assert_allclose(jax.jit(type(model).__call__)(model, pixels), model.logits(pixels), atol=1e-3)
    np.testing.assert_equal(jax.tree.leaves(loaded.support), jax.tree.leaves(model.support))
    assert len(loaded.support_features().groups[0]) == 10
    assert np.mean(loaded.held_out.argmax(axis=1) == loaded.numbers) == classifier.report_.accuracy


def test_unlabelled_images_are_refused_by_a_method_that_would_ignore_them(vit):
    with pytest.raises(ValueError, match="Method ncc reads no unlabelled images"):
        Classifier("ncc", vit).fit(*ARRAYS, unlabelled=ARRAYS[0])
