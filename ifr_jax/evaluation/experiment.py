"""An experiment: all that decides a run's results, in the JSON form that a work folder records, and how two compare.

Its keys are `KEYS`, which the docstring of `results.py` explains.
"""

import functools
import hashlib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

import ifr_jax
from ifr_jax.backbones.joint import shareable_name
from ifr_jax.backbones.preprocessing import complete_preprocessing
from ifr_jax.backbones.saving import complete_network, describe_network, program_hash
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import MAPS, Features
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.data.sampler import Sizes
from ifr_jax.evaluation.config import EvalConfig
from ifr_jax.evaluation.features import DatasetFeatures, GivenFeatures
from ifr_jax.evaluation.schedule import Schedule
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods.registry import KIND, KINDS, REVISION, complete_method, describe_method
from ifr_jax.runtime.devices import device_policy, num_cores
from ifr_jax.storage import formats
from ifr_jax.storage.privacy import shareable

Experiment = dict[str, Any]

KEYS = ("config", "weights_sha256", "network", "preprocessing", "pooled", "datasets")

_COPIED_SETTINGS = (
    *("precision", "head_precision", "queries", "names", "split"),
    *("num_episodes", "seed", "num_seeds", "steps", "trained_on"),
)
_WORDNET_ID = re.compile(r"\bn[0-9]{8}(?![0-9])")
_IMAGENET_WARNINGS = {
    True: "The backbone was trained on all of ImageNet, so these classes are not new to it.",
    None: "The backbone's training data is unknown, so these classes may not be new to it.",
}
_COMPILERS = ("jax", "jaxlib", "flax", "optax")
_LIBRARY = Path(__file__).parents[1]
_PACKAGES_IN_PROGRAMS = ("core", "methods", "runtime", "backbones")


def describe_experiment(
    config: EvalConfig, features: Mapping[str, DatasetFeatures], embedder: Embedder | None
) -> Experiment:
    """Returns the experiment of a run. One on given features has no embedder."""

    def describe_methods(methods: Mapping[str, Method]) -> dict[str, Any]:
        return {name: describe_method(method) for name, method in methods.items()}

    everywhere = [config.methods, *map(config.methods_on, config.per_dataset)]
    settings = {
        "datasets": list(map(shareable, config.datasets.values())),
        "methods": describe_methods(config.methods),
        "per_dataset": {dataset: describe_methods(own) for dataset, own in config.per_dataset.items()},
        "transductive": [name for name in config.methods if any(own[name].needs.unlabelled for own in everywhere)],
        "searches": config.searches,
        "backbone": "given features",
        "image_size": None,
        "pooling": None,
        **{key: getattr(config, key) for key in _COPIED_SETTINGS},
        "protocol": shareable(config.protocol),
    }
    datasets = {name: describe_dataset(own.dataset, own.decoding, own.saw_imagenet) for name, own in features.items()}
    for name, own in features.items():
        if isinstance(own, GivenFeatures):
            datasets[name]["features_sha256"] = own.sha256
    experiment = dict.fromkeys(KEYS) | {"config": settings, "datasets": datasets}
    if embedder is not None:
        given, backbone = config.backbone, embedder.backbone
        settings["backbone"] = shareable_name(given) if isinstance(given, str | os.PathLike) else type(given).__name__
        settings["image_size"], settings["pooling"] = backbone.preprocessing.image_size, backbone.facts.pooling
        experiment["weights_sha256"], experiment["network"] = embedder.weights_hash, describe_network(backbone)
        # `pooled` is "mean" under either pooling, for a backbone with no embedding of its own.
        experiment["preprocessing"], experiment["pooled"] = backbone.preprocessing, embedder.output_shapes.pooling
    return formats.describe(experiment)


def describe_dataset(dataset: Dataset, decoding: Decoding, saw_imagenet: bool | None) -> dict[str, Any]:
    """Returns how the dataset was read, what identifies its classes, and any warning about results on it."""
    is_imagenet = any(map(_WORDNET_ID.search, dataset.class_sizes))
    sampled = [list(map(int, classes)) for classes in (*dataset.groups.values(), *dataset.nodes.values())]
    structure = ([int(n) for n in dataset.class_sizes.values()], sorted(sampled))
    return {
        "description": dataset.description,
        "classes_sha256": _sha256(structure),
        "meta_dataset": dataset.meta_dataset,
        "levels": None if decoding is FULL_RANGE else decoding.describe()["levels"],
        "warning": _IMAGENET_WARNINGS.get(saw_imagenet) if is_imagenet else None,
    }


_version = functools.cache(importlib.metadata.version)


def describe_environment() -> dict[str, Any]:
    """Returns the `versions` and `hardware` entries of a summary."""
    versions = {"ifr_jax": ifr_jax.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: _version(name) for name in (*_COMPILERS, "numpy", "pillow")},
        "hardware": {
            "platform": jax.default_backend(),
            "device": jax.local_devices()[0].device_kind,
            "num_devices": jax.device_count(),
            "num_processes": jax.process_count(),
            "machine": platform.machine(),
            "cpu_cores": num_cores(),
        },
    }


def complete_experiment(stored: Experiment, in_use: Iterable[Method] = ()) -> Experiment:
    """Fills in the default of each field that a stored method, network or preprocessing has gained since."""
    in_use = list(in_use)

    def complete_one(method: dict[str, Any]) -> dict[str, Any]:
        completed = complete_method(method, in_use)
        if completed[KIND] in KINDS and KINDS[completed[KIND]].revision != method[REVISION]:
            return method | {KIND: completed[KIND]}  # Today's defaults say nothing of another revision.
        return completed

    def complete_methods(methods: Mapping[str, Any]) -> dict[str, Any]:
        return {name: complete_one(method) for name, method in methods.items()}

    config = stored["config"] | {
        "methods": complete_methods(stored["config"]["methods"]),
        "per_dataset": {name: complete_methods(own) for name, own in stored["config"]["per_dataset"].items()},
    }
    network = stored["network"] and complete_network(stored["network"])
    preprocessing = stored["preprocessing"] and complete_preprocessing(stored["preprocessing"])
    return stored | {"config": config, "network": network, "preprocessing": preprocessing}


def with_methods(experiment: Experiment, sources: Mapping[str, Experiment]) -> Experiment:
    """Returns the experiment with just these methods. `sources` gives, by name, the experiment to copy each from."""
    config = experiment["config"] | {"methods": {}, "per_dataset": {}, "transductive": [], "searches": {}}
    for name, source in sources.items():
        config["methods"][name] = source["config"]["methods"][name]
        for dataset, own in source["config"]["per_dataset"].items():
            if name in own:
                config["per_dataset"].setdefault(dataset, {})[name] = own[name]
        if name in source["config"]["transductive"]:
            config["transductive"].append(name)
        if name in source["config"]["searches"]:
            config["searches"][name] = source["config"]["searches"][name]
    return experiment | {"config": config}


def method_on(experiment: Experiment, name: str, dataset: str) -> dict[str, Any]:
    """Returns the description of the method that runs under this name on a dataset."""
    config = experiment["config"]
    return config["per_dataset"].get(dataset, {}).get(name, config["methods"][name])


def given_hashes(experiment: Mapping[str, Any]) -> dict[str, str]:
    """Returns the hash of each dataset's given features, or nothing if a backbone computed them."""
    return {name: own["features_sha256"] for name, own in experiment["datasets"].items() if "features_sha256" in own}


def differences(experiment: Experiment, other: Experiment) -> list[str]:
    """Names the settings in which two experiments differ, but not their paths, nor a method that only one has."""
    shared = experiment["config"]["methods"].keys() & other["config"]["methods"].keys()
    compares_networks = experiment["network"] is not None and other["network"] is not None

    def identity(one: Experiment) -> dict[str, Any]:
        return {
            **with_methods(one, dict.fromkeys(shared, one))["config"],
            "transductive": None,  # It follows from the methods.
            "searches": None,  # What they chose is in the methods.
            "trained_on": None,  # It only sorts the results into seen and unseen.
            "backbone": one["weights_sha256"],
            "architecture": one["network"] if compares_networks else None,
            "preprocessing": one["preprocessing"],
            "pooling": one["pooled"],
            "datasets": {name: dataset["classes_sha256"] for name, dataset in one["datasets"].items()},
            "features": given_hashes(one),
            "levels": {name: dataset["levels"] for name, dataset in one["datasets"].items() if dataset["levels"]},
        }

    return formats.differences(identity(experiment), identity(other))


def describe_code(
    config: EvalConfig, features: Mapping[str, DatasetFeatures], schedules: Mapping[str, Schedule]
) -> dict[str, dict[str, Any]]:
    """Identifies the code of the user's own methods, so that an edit is noticed. Built-in ones have their revision.

    Returns:
        By the method's name, `programs` and `context`. The first has, for each dataset, a hash of what the method
        compiles to, or None if it cannot be traced. The second is a hash of all but an edit that changes a program.
    """
    code: dict[str, dict[str, Any]] = {}
    for dataset, own in features.items():
        for name, method in config.methods_on(dataset).items():
            if type(method).__module__.partition(".")[0] != _LIBRARY.name:
                entry = code.setdefault(name, {"context": _context_hash(method), "programs": {}})
                entry["programs"][dataset] = _program_hash(method, schedules[dataset][0].sizes, own)
    return code


def _program_hash(method: Method, sizes: Sizes, features: DatasetFeatures) -> str | None:
    needs, count = method.needs, sizes.num_support
    layout = features.layout(needs.representation)
    views = features.layout(MAPS).for_images(needs.num_views, count) if needs.num_views else None
    labels, mask = jax.ShapeDtypeStruct((count,), jnp.int32), jax.ShapeDtypeStruct((count,), bool)
    support = Support(layout.for_images(count), labels, sizes.num_classes, views, mask)
    try:
        program = program_hash(_logits, method, support, layout.for_images(sizes.num_query))
    except Exception:  # Its `specialize` may need real features. Any other failure comes again when it runs.
        return None
    return _sha256((program, layout.kind, needs.augmentations))


def _logits(method: Method, support: Support, query: Features) -> jax.Array:
    return method.predict(method.fit(support, jax.random.key(0), unlabelled=Queries(query)), query)


def _context_hash(method: Method) -> str:
    versions = [importlib.metadata.version(package) for package in _COMPILERS]
    settings = (jax.default_backend(), device_policy(), jax.enable_x64.value, jax.default_matmul_precision.value)
    fields = sorted(describe_method(method))  # A new one changes the program, even at a default that changes no result.
    return _sha256((_library_hash(), versions, settings, fields))


@functools.cache
def _library_hash() -> str:
    paths = sorted(path for package in _PACKAGES_IN_PROGRAMS for path in (_LIBRARY / package).rglob("*.py"))
    return _sha256([path.read_bytes() for path in paths])


def _sha256(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
