"""What a summary records of the data, the software and the hardware."""

import hashlib
import importlib.metadata
import platform
import re
from typing import Any

import jax

import ifr_jax
from ifr_jax.data.dataset import Dataset
from ifr_jax.data.images import Decoding
from ifr_jax.evaluation.depth import LEVELS, describe_levels
from ifr_jax.runtime.threads import num_cores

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
