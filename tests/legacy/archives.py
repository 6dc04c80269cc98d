"""Opens what earlier releases stored, and compares its numbers. stored/README.md describes the archives."""

import csv
import json
import tarfile
from pathlib import Path

import jax
import numpy as np
import pytest

from ifr_jax import load_backbone
from tests.samples import ROOT

STORED = ROOT / "tests/stored"
V1, MORE = (json.loads((STORED / f"{name}.json").read_text()) for name in ("v1", "v1_more"))


def cases(names, quick):
    """Returns the names as parameters, all slow but these."""
    assert set(quick) <= set(names)
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in names]


def unpack(name, folder):
    with tarfile.open(STORED / name) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Debian 12's Python, 3.11.2, has no filters.
        archive.extractall(folder)


def unpacked(name, tmp_path_factory):
    unpack(name, folder := tmp_path_factory.mktemp("stored"))
    return folder


def some_maps(folder, probes):
    """Returns up to 16 channels of the two right-hand corners of two images' maps."""
    backbone = load_backbone(folder)
    maps = jax.jit(lambda b, x: b(x))(backbone, backbone.preprocessing.normalise(np.stack(probes[:2])))
    return np.asarray(maps)[:, [0, -1], -1, :16]


def accuracies(workdir):
    """Returns each episode's accuracy, by dataset and method."""
    found = {}
    for row in csv.DictReader(Path(workdir, "episodes.csv").read_text().splitlines()):
        found.setdefault(f"{row['dataset']} {row['method']}", []).append(round(float(row["accuracy"]), 6))
    return found


def assert_same_logits(found, expected):
    """The gaps between classes are compared too, since they can be tiny beside the logits themselves."""
    np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-3 * np.ptp(expected))
    gaps = np.diff(expected)
    np.testing.assert_allclose(np.diff(found), gaps, rtol=0, atol=5e-3 * np.abs(gaps).max())
