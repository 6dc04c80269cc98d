import collections
import dataclasses
import gc
import json
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import pytest
import safetensors.numpy

from ifr_jax import Classifier, evaluate
from ifr_jax.backbones.families import FAMILIES
from ifr_jax.backbones.registry import NETWORKS
from ifr_jax.features import embedder
from ifr_jax.methods.registry import KINDS, METHODS
from ifr_jax.runtime import devices
from tests.drawings import small_vit, write_bars
from tests.reference.synthetic_weights import synthetic_tensor
from tests.samples import REFERENCE, ROOT, OneLayer, write_classes


def pytest_configure(config):
    """Has this process, its workers and the processes that tests start compile quickly, into one cache.

    An entry that another process is still writing fails to decompress, whereupon JAX warns and compiles.
    """
    gc.set_threshold(100_000)  # Tracing makes many objects that live long, and the usual 700 would scan them often.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if "PYTEST_CURRENT_TEST" in os.environ or hasattr(config, "workerinput"):  # The outer process has done it.
        return
    folder = tempfile.TemporaryDirectory(prefix="compiled", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    if jax.__version_info__ < (0, 11):  # The older code generator takes a third of the time. Later releases lack it.
        quicker = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{quicker} {os.environ.get('XLA_FLAGS', '')}"
    for name, value in {
        "jax_disable_most_optimizations": True,
        "jax_compilation_cache_dir": os.environ.get("IFR_JAX_TEST_PROGRAMS", folder.name),
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_traceback_in_locations_limit": 0,
    }.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_docs.py")  # Were it last, one core would idle for minutes.
    for item in items:
        if isinstance(item, pytest.DoctestItem) and "load_backbone(" in item.dtest.docstring:  # Which downloads.
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True, scope="module")
def room_for_programs():
    """Each loaded program takes memory mappings, and Linux allows a process 65,530. The cache on disk keeps them."""
    if (maps := Path("/proc/self/maps")).exists() and maps.read_bytes().count(b"\n") > 40_000:
        jax.clear_caches()


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("IFR_JAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def own_log(monkeypatch):
    """Undoes what the command does to the library's logger, whose stream would be closed for the next test."""
    log = logging.getLogger("ifr_jax")
    monkeypatch.setattr(log, "handlers", [])
    monkeypatch.setattr(log, "propagate", True)
    log.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def own_registries():
    """Forgets what a test registers, and the files of its own that it imports."""
    tables, modules = [(table, dict(table)) for table in (METHODS, KINDS, NETWORKS, FAMILIES)], set(sys.modules)
    yield
    for table, entries in tables:
        table.clear()
        table.update(entries)
    for name in {path.stem for path in (ROOT / "examples").glob("*.py")} - modules:
        sys.modules.pop(name, None)


@pytest.fixture
def change_policy(monkeypatch):
    """Changes sizes in the policy of any device, for programs that are traced afterwards."""

    def change(**sizes):
        for name in ("CPU", "ACCELERATOR"):
            monkeypatch.setattr(devices, name, dataclasses.replace(getattr(devices, name), **sizes))

    return change


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def full_compilation():
    """For tests that spend longer running their programs than compiling them."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture(scope="session")
def url_tensors():
    shapes = json.loads((REFERENCE / "backbone_shapes.json").read_text())["url_resnet18"]
    return {name: synthetic_tensor(name, tuple(shape)) for name, shape in shapes.items()}


@pytest.fixture(scope="session")
def url_weights(url_tensors, tmp_path_factory):
    path = tmp_path_factory.mktemp("weights") / "url.safetensors"
    safetensors.numpy.save_file(url_tensors, path)
    return path


@pytest.fixture
def shapes(tmp_path):
    """A flat dataset of 6 classes with 6 images each."""
    return write_classes(tmp_path / "shapes", {f"class{k}": 6 for k in range(6)})


@pytest.fixture(scope="session")
def backbone():
    return OneLayer()


@pytest.fixture
def run(shapes, backbone):
    """A small evaluation."""

    def run(methods="ncc", datasets=shapes, **options):
        defaults = {"backbone": backbone, "protocol": "3way2shot", "num_episodes": 4}
        return evaluate(datasets, methods, **defaults | options)

    return run


@pytest.fixture
def embedded(monkeypatch):
    """Counts the passes through the backbone of each (image, view)."""
    counts, original = collections.Counter(), embedder.Embedder.__call__

    def counting(self, pixels, representations, view=None, hashes=()):
        counts.update((image, view) for image in hashes)
        return original(self, pixels, representations, view, hashes)

    monkeypatch.setattr(embedder.Embedder, "__call__", counting)
    return counts


@pytest.fixture
def real_data():
    if "IFR_JAX_TEST_DATA" not in os.environ:
        pytest.skip("IFR_JAX_TEST_DATA does not name a folder holding omniglot/, flowers17/ and records_sample/")
    return Path(os.environ["IFR_JAX_TEST_DATA"])


@pytest.fixture
def real_specs():
    if "IFR_JAX_TEST_SPECS" not in os.environ:
        pytest.skip("IFR_JAX_TEST_SPECS does not name a folder holding Meta-Dataset's *_dataset_spec.json")
    return Path(os.environ["IFR_JAX_TEST_SPECS"])


@pytest.fixture(scope="session")
def bars(tmp_path_factory):
    """Two class folders of five drawings. Tests must not change them."""
    return write_bars(tmp_path_factory.mktemp("bars"))


@pytest.fixture(scope="session")
def vit():
    return small_vit()


@pytest.fixture(scope="session")
def classifier(bars, vit):
    return Classifier(backbone=vit).fit(bars)


@pytest.fixture(scope="session")
def saved(classifier, tmp_path_factory):
    classifier.save(folder := tmp_path_factory.mktemp("saved") / "model")
    return folder


@pytest.fixture
def beside_bars(bars, tmp_path, monkeypatch):
    """Works in a folder that has its own copy of `bars`."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(bars, "bars")
