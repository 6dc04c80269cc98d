"""From files to the device: each image is read once, decoded once, and sent as bytes."""

import collections
import os

import numpy as np
import pytest
from PIL import Image

from ifr_jax.data.sampler import Sampler
from ifr_jax.features import decoding
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import IFR, NCC
from ifr_jax.storage import files

EVERY_IMAGE = {"protocol": "6way2shot", "num_episodes": 2}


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


def test_an_image_is_read_and_decoded_once_for_itself_and_its_views(run, read, embedded, monkeypatch):
    decoded = counted(monkeypatch, decoding, "decode", lambda content, name, *_: name)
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


@pytest.mark.parametrize("workdir", ["first", "second"])
def test_a_later_run_reads_no_image(run, read, tmp_path, workdir):
    first = run(num_episodes=1, workdir=tmp_path / "first")
    assert read.total() == 36 + 1  # Half of them only to check that they are images.
    read.clear()
    assert run(num_episodes=1, workdir=tmp_path / workdir) == first
    assert not read


def test_a_file_that_changed_but_kept_its_size_and_date_is_read_again(run, shapes, read, embedded):
    path = shapes / "class0" / "0.png"
    Image.new("RGB", (4, 4), "red").save(path, "BMP")
    first, before = run(**EVERY_IMAGE), path.stat()
    Image.new("RGB", (4, 4), "blue").save(path, "BMP")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    read.clear()
    assert run(**EVERY_IMAGE).episodes[0].images != first.episodes[0].images
    assert list(read) == [str(path)] and embedded.total() == 37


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


@pytest.mark.slow
def test_workers_decode_as_this_process_does(run, shapes, tmp_path, monkeypatch, change_policy):
    expected = run(**EVERY_IMAGE)
    change_policy(decodes_in_workers=True)
    monkeypatch.setattr(decoding, "_MIN_IMAGES_FOR_WORKERS", 1)
    monkeypatch.setattr(decoding, "num_readers", lambda: 2)
    monkeypatch.delattr(decoding, "decode")
    assert run(cache_dir=tmp_path / "other", **EVERY_IMAGE) == expected
    os.truncate(shapes / "class3" / "1.png", 60)
    with pytest.raises(ValueError, match=r"^Cannot read image .*class3/1\.png [^\n]*$"):
        run(cache_dir=tmp_path / "other", **EVERY_IMAGE)
