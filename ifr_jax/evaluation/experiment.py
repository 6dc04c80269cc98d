"""An experiment: all that decides a run's results, as a work folder records it, and when two are the same.

How an evaluation maps a dataset's images of more than 8 bits to bytes, and how its experiment records that.

What a summary records of the data, the software and the hardware.

Notices that a method's code has changed since results were stored.

A user's method is known by the program that it compiles to, so a comment or a new name is no edit. Programs can be
compared only if the same library and the same compiler made them.
"""

import functools
import hashlib
import importlib.metadata
import logging
import platform
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

import ifr_jax
from ifr_jax.backbones.preprocessing import complete_preprocessing
from ifr_jax.backbones.saving import complete_network, program_hash
from ifr_jax.core.method import Method
from ifr_jax.core.outputs import MAPS, Features
from ifr_jax.core.support import Queries, Support
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import may_be_deep
from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.data.sampler import Sizes
from ifr_jax.errors import InputError
from ifr_jax.features.cache import FeatureCache
from ifr_jax.features.decoding import decoding_for, probed_images
from ifr_jax.methods.registry import complete_method
from ifr_jax.runtime.devices import device_policy, in_threads, num_cores, num_readers
from ifr_jax.storage import formats as descriptions
from ifr_jax.storage.formats import Format

if TYPE_CHECKING:
    from ifr_jax.evaluation.features import Supply

LEVELS = "levels"
"""The key in a dataset's entry. None means that they were not measured, and the images are read by `FULL_RANGE`."""

_SHALLOW = "8 bits"  # The kind of an empty entry in the cache, under a hash of such an image's stamp.

_log = logging.getLogger(__name__)


def choose_decoding(name: str, dataset: Dataset, stored: Mapping[str, Any] | None, cache: FeatureCache) -> Decoding:
    """Returns the decoding that the stored experiment began with, or else one that suits the dataset."""
    if stored is not None and name in stored["datasets"]:
        described = stored["datasets"][name][LEVELS]
        if described is None:
            return FULL_RANGE
        decoding = Decoding.restore({LEVELS: described})
        for levels in decoding.levels:
            _log.info("%s: reading %s, as the stored results did.", name, levels)
        return decoding
    if dataset.meta_dataset is None and not cache.repairing(lambda: _may_hold_deep_images(dataset, cache)):
        return Decoding()
    return decoding_for(name, dataset)


def describe_levels(decoding: Decoding) -> list[dict[str, Any]] | None:
    """Returns what a dataset's entry holds under `LEVELS`."""
    return None if decoding is FULL_RANGE else decoding.describe()[LEVELS]


def _may_hold_deep_images(dataset: Dataset, cache: FeatureCache) -> bool:
    """Looks at the images that would be measured, and remembers those of 8 bits, so that a later run reads none."""

    def look(image: int) -> tuple[bool, bytes | None]:
        """Returns whether the image may be deep, and any key that the cache lacks for it."""
        stamp = dataset.stamp(image)
        key = hashlib.sha256(ascii(stamp).encode()).digest() if stamp else None
        if key and cache.holds(_SHALLOW, [key]) == [True]:
            return False, None
        try:
            return may_be_deep(dataset.read(image)), key
        except InputError:  # It is refused when it is needed, if it ever is.
            return False, None

    looks = list(in_threads(look, probed_images(dataset.num_images), num_readers()))
    cache.write((_SHALLOW, key, b"") for is_deep, key in looks if key and not is_deep)
    return any(is_deep for is_deep, _ in looks)


Experiment = dict[str, Any]

KEYS = ("config", "weights_sha256", "network", "preprocessing", "pooled", "datasets")

FEATURES_HASH = "features_sha256"
"""A key of a dataset's entry, if its features were given. All that describes a backbone is then None."""


FORMAT = Format("results", 5, "Give the --workdir of `ifr evaluate`.")
"""Of a whole work folder. Its upgrades take an experiment."""


def given_hashes(experiment: Mapping[str, Any]) -> dict[str, str]:
    """Returns what identifies any given features, by dataset."""
    return {name: own[FEATURES_HASH] for name, own in experiment["datasets"].items() if FEATURES_HASH in own}


def complete_experiment(stored: Experiment, in_use: Iterable[Method] = ()) -> Experiment:
    """Gives a stored experiment every field that has been added since, at the value that its absence meant."""
    in_use = list(in_use)

    def complete_methods(methods: Mapping[str, Any]) -> dict[str, Any]:
        return {name: complete_method(method, in_use) for name, method in methods.items()}

    config = stored["config"] | {
        "methods": complete_methods(stored["config"]["methods"]),
        "per_dataset": {name: complete_methods(own) for name, own in stored["config"]["per_dataset"].items()},
    }
    network = stored["network"] and complete_network(stored["network"])
    preprocessing = stored["preprocessing"] and complete_preprocessing(stored["preprocessing"])
    return stored | {"config": config, "network": network, "preprocessing": preprocessing}


def with_methods(experiment: Experiment, names: Iterable[str], *others: Experiment) -> Experiment:
    """Returns the experiment with these methods, each as the first of these experiments that has it describes it."""
    configs = [one["config"] for one in (experiment, *others)]
    owners = {name: next(config for config in configs if name in config["methods"]) for name in names}
    per_dataset = {
        dataset: own
        for dataset in experiment["datasets"]
        if (
            own := {
                n: c["per_dataset"][dataset][n] for n, c in owners.items() if n in c["per_dataset"].get(dataset, {})
            }
        )
    }
    methods = {name: config["methods"][name] for name, config in owners.items()}
    transductive = [name for name, config in owners.items() if name in config["transductive"]]
    searches = {name: config["searches"][name] for name, config in owners.items() if name in config["searches"]}
    changes = {"methods": methods, "per_dataset": per_dataset, "transductive": transductive, "searches": searches}
    return experiment | {"config": experiment["config"] | changes}


def differences(experiment: Experiment, other: Experiment) -> list[str]:
    """Names what keeps two completed experiments from being the same one.

    Where the files lie is not among it, nor is a method that only one of them has.
    """
    shared = experiment["config"]["methods"].keys() & other["config"]["methods"].keys()
    compares_networks = experiment["network"] is not None and other["network"] is not None

    def identity(entries: Experiment) -> dict[str, Any]:
        return {
            **with_methods(entries, shared)["config"],
            "transductive": None,  # It follows from the methods.
            "searches": None,  # What they chose is in the methods.
            "backbone": entries["weights_sha256"],
            "architecture": entries["network"] if compares_networks else None,
            "preprocessing": entries["preprocessing"],
            "pooling": entries["pooled"],
            "datasets": {name: dataset["classes_sha256"] for name, dataset in entries["datasets"].items()},
            "features": given_hashes(entries),
            LEVELS: {name: dataset[LEVELS] for name, dataset in entries["datasets"].items() if dataset.get(LEVELS)},
            "trained_on": None,  # It only sorts the results into seen and unseen.
        }

    return descriptions.differences(identity(experiment), identity(other))


_WORDNET_ID = re.compile(r"\bn[0-9]{8}(?![0-9])")
_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")


def describe_dataset(dataset: Dataset, decoding: Decoding, saw_imagenet: bool) -> dict[str, Any]:
    """Returns how the dataset was read, what identifies its classes, and any warning about results on it."""
    is_leak = saw_imagenet and any(map(_WORDNET_ID.search, dataset.class_sizes))
    warning = "The backbone was trained on all of ImageNet, so these classes are not new to it."
    sampled = [list(map(int, classes)) for classes in (*dataset.groups.values(), *dataset.nodes.values())]
    structure = ([int(n) for n in dataset.class_sizes.values()], sorted(sampled))
    return {
        "description": dataset.description,
        "classes_sha256": hashlib.sha256(repr(structure).encode()).hexdigest(),
        "meta_dataset": dataset.meta_dataset,
        LEVELS: describe_levels(decoding),
        "warning": warning if is_leak else None,
    }


def describe_environment() -> dict[str, Any]:
    """Returns the `versions` and `hardware` entries of a summary."""
    versions = {"ifr_jax": ifr_jax.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {package: importlib.metadata.version(package) for package in _PACKAGES},
        "hardware": {
            "platform": jax.default_backend(),
            "device": jax.local_devices()[0].device_kind,
            "num_devices": jax.device_count(),
            "num_processes": jax.process_count(),
            "machine": platform.machine(),
            "cpu_cores": num_cores(),
        },
    }


CODE = "code"
"""The entry of a part's experiment that holds what `describe_code` gave. Earlier releases wrote none."""

_LIBRARY = Path(__file__).parents[1]
_PACKAGES_IN_PROGRAMS = ("core", "methods", "runtime", "backbones")
_COMPILERS = ("jax", "jaxlib", "flax", "optax")
_HASH_LENGTH = 16


def describe_code(
    methods: Mapping[str, Mapping[str, Method]], sizes: Mapping[str, Sizes], supplies: Mapping[str, "Supply"]
) -> dict[str, Any]:
    """Returns what identifies the code, given each dataset's methods and the sizes of one of its episodes."""
    versions = [importlib.metadata.version(package) for package in _COMPILERS]
    settings = (jax.default_backend(), device_policy(), jax.enable_x64.value, jax.default_matmul_precision.value)
    programs = {
        dataset: {
            name: _program(method, sizes[dataset], supplies[dataset])
            for name, method in own.items()
            if _is_users(method)
        }
        for dataset, own in methods.items()
    }
    return {"library": _library_hash(), "compiler": _hash(repr((versions, settings)).encode()), "programs": programs}


def check_unedited(experiment: Experiment, stored: Iterable[Experiment], folder: object) -> None:
    """Refuses stored results of a method that has been edited, and warns where that cannot be told."""
    verdicts = [verdict for earlier in stored for verdict in _verdicts(experiment, earlier)]
    if edited := sorted({name for name, is_same in verdicts if is_same is False}):
        raise InputError(
            f"Workdir {folder} holds results of different code for {', '.join(edited)}; "
            "choose another workdir, remove this one, or undo the edit."
        )
    if unknown := sorted({name for name, is_same in verdicts if is_same is None}):
        _log.warning(
            "The code of %s cannot be compared with the code that gave the stored results, which are kept. "
            "If you have edited it, choose another workdir.",
            ", ".join(unknown),
        )


def with_earlier_code(code: Mapping[str, Any], stored: Experiment) -> dict[str, Any]:
    """Adds what identifies the stored methods that this run leaves out, if that can still be compared."""
    then = stored.get(CODE, {})
    if any(code[key] != then.get(key) for key in ("library", "compiler")):
        return dict(code)
    return {**code, "programs": {name: then["programs"].get(name, {}) | own for name, own in code["programs"].items()}}


def _verdicts(experiment: Experiment, stored: Experiment) -> Iterable[tuple[str, bool | None]]:
    """Yields each method's name and whether its code is the same, or None if that is not known."""
    now, then = experiment[CODE], stored.get(CODE, {})
    for name, description in experiment["config"]["methods"].items():
        if name not in stored["config"]["methods"]:
            continue
        has_same_fields = description.keys() == stored["config"]["methods"][name].keys()
        for dataset, programs in now["programs"].items():
            earlier = then.get("programs", {}).get(dataset, {}).get(name)
            if now["library"] != then.get("library"):
                yield name, None
            elif name not in programs or (earlier and earlier == programs[name]):
                yield name, True
            else:  # A new field changes the program, even at a default that changes no result.
                is_comparable = earlier and programs[name] and has_same_fields and now["compiler"] == then["compiler"]
                yield name, False if is_comparable else None


def _program(method: Method, sizes: Sizes, supply: "Supply") -> str | None:
    """Returns a hash of all that the method computes on an episode, or None if it cannot be traced as it is."""
    needs, count = method.needs, sizes.num_support
    layout = supply.layout(needs.representation)
    views = supply.layout(MAPS).for_images(needs.num_views, count) if needs.num_views else None
    labels, mask = jax.ShapeDtypeStruct((count,), jnp.int32), jax.ShapeDtypeStruct((count,), bool)
    support = Support(layout.for_images(count), labels, sizes.num_classes, views, mask)
    try:
        program = program_hash(_logits, method, support, layout.for_images(sizes.num_query))
    except Exception:  # Its `specialize` may need real features. Any other failure comes again when it runs.
        return None
    return _hash(repr((program, layout.kind, needs.augmentations)).encode())


def _logits(method: Method, support: Support, query: Features) -> jax.Array:
    return method.predict(method.fit(support, jax.random.key(0), unlabelled=Queries(query)), query)


def _is_users(method: Method) -> bool:
    return type(method).__module__.partition(".")[0] != _LIBRARY.name


@functools.cache
def _library_hash() -> str:
    paths = sorted(path for package in _PACKAGES_IN_PROGRAMS for path in (_LIBRARY / package).rglob("*.py"))
    return _hash(b"".join(path.read_bytes() for path in paths))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]
