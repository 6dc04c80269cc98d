"""An evaluation reads a dataset's deep images by one mapping, which it records and resumes with."""

import gzip
import json
import logging

import numpy as np
import pytest
from PIL import Image

from ifr_jax.data.levels import FULL_RANGE
from ifr_jax.evaluation import experiment
from ifr_jax.evaluation.workdir import read_runs
from ifr_jax.features import decoding as originals
from ifr_jax.reporting.sections import list_settings, merge

BAND = [{"kind": "integer", "black": 3000, "white": 3255}]


@pytest.fixture
def greys(tmp_path):
    """The same pictures in 8 bits, and in a band of 16 bits that is 256 values wide."""
    rng = np.random.default_rng(0)
    for label in "abcd":
        pattern = rng.integers(0, 128, (4, 4))
        for index in range(6):
            pixels = pattern + rng.integers(0, 128, (4, 4))
            pixels[0] = 0, 0, 255, 255
            for name, stored in (("shallow", pixels.astype(np.uint8)), ("deep", (3000 + pixels).astype(np.uint16))):
                (tmp_path / name / label).mkdir(parents=True, exist_ok=True)
                Image.fromarray(stored).save(tmp_path / name / label / f"{index}.png")
    return tmp_path / "shallow", tmp_path / "deep"


def accuracies(evaluation):
    return [episode.accuracy for episode in evaluation.episodes]


def test_a_narrow_band_gives_the_results_of_its_pictures(run, greys, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ifr_jax")
    shallow, deep = (run(datasets=folder, workdir=tmp_path / "out" / folder.name) for folder in greys)
    assert accuracies(deep) == accuracies(shallow)
    assert deep.summary["datasets"]["deep"]["levels"] == BAND
    assert shallow.summary["datasets"]["shallow"]["levels"] == []
    assert "deep: reading 3000 as black and 3255 as white" in caplog.text
    (section,) = merge(read_runs(tmp_path / "out"))
    assert ("levels of deep", "kind=integer black=3000.0 white=3255.0") in list_settings(section)


def test_no_jpeg_is_drafted(run, greys, monkeypatch):
    decodings = set()

    def decode(content, name, levels, min_side, original=originals.decode):
        decodings.add((levels, min_side))
        return original(content, name, levels, min_side)

    monkeypatch.setattr(originals, "decode", decode)
    run(datasets=greys)
    assert len(decodings) == 2 and {min_side for _, min_side in decodings} == {None}


def test_a_run_resumes_with_its_stored_levels(run, greys, tmp_path, monkeypatch):
    first = run(datasets=greys[1], workdir=tmp_path / "out")
    monkeypatch.delattr(experiment, "decoding_for")
    assert run(datasets=greys[1], workdir=tmp_path / "out") == first


def test_a_run_that_recorded_no_levels_keeps_the_full_range(run, greys, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(experiment, "decoding_for", lambda name, dataset: FULL_RANGE)
        plain = run(datasets=greys[1], workdir=tmp_path / "out")
    (part,) = (tmp_path / "out/parts").iterdir()
    content = json.loads(gzip.decompress(part.read_bytes()))
    del content["results"][2:]
    part.write_bytes(gzip.compress(json.dumps(content).encode()))
    (tmp_path / "out/summary.json").unlink()
    assert run(datasets=greys[1], workdir=tmp_path / "out") == plain
    assert accuracies(run(datasets=greys[1])) != accuracies(plain)
