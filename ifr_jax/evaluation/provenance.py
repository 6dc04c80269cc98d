"""What a summary records of the methods, the software and the hardware."""

import dataclasses
import importlib.metadata
import platform
from typing import Any

import jax

import ifr_jax
from ifr_jax.core.method import Method
from ifr_jax.features.execution import PRECISION, num_cores
from ifr_jax.methods.registry import METHODS

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "numpy", "pillow")


def describe_method(method: Method) -> dict[str, Any]:
    """Returns the method's kind and every hyperparameter."""
    kinds = {cls: name for name, cls in METHODS.items()}
    fields = {field.name: getattr(method, field.name) for field in dataclasses.fields(method)}
    return {"method": kinds.get(type(method), type(method).__qualname__), **fields}


def describe_environment() -> dict[str, Any]:
    """Returns the `precision`, `versions` and `hardware` entries of a summary."""
    versions = {"ifr_jax": ifr_jax.__version__, "python": platform.python_version()}
    return {
        "precision": PRECISION,
        "versions": versions | {package: importlib.metadata.version(package) for package in _PACKAGES},
        "hardware": {
            "platform": jax.default_backend(),
            "device": jax.local_devices()[0].device_kind,
            "machine": platform.machine(),
            "cpu_cores": num_cores(),
        },
    }
