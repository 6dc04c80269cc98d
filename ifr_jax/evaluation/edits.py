"""Notices that a method's code has changed since results were stored.

A user's method is known by the program that it compiles to, so a comment or a new name is no edit. Programs can be
compared only if the same library and the same compiler made them.
"""

import functools
import hashlib
import importlib.metadata
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from ifr_jax.backbones.saved_form import program_hash
from ifr_jax.core.method import Method, fit_with_pool
from ifr_jax.core.queries import Queries
from ifr_jax.core.readouts import MAPS
from ifr_jax.core.shapes import Features
from ifr_jax.core.support import Support
from ifr_jax.data.sampler import Sizes
from ifr_jax.errors import InputError
from ifr_jax.evaluation.experiment import Experiment
from ifr_jax.evaluation.supply import Supply
from ifr_jax.runtime.policy import device_policy

CODE = "code"
"""The entry of a part's experiment that holds what `describe_code` gave. Earlier releases wrote none."""

_LIBRARY = Path(__file__).parents[1]
_PACKAGES_IN_PROGRAMS = ("core", "methods", "runtime", "backbones")
_COMPILERS = ("jax", "jaxlib", "flax", "optax")
_HASH_LENGTH = 16

_log = logging.getLogger(__name__)


def describe_code(
    methods: Mapping[str, Mapping[str, Method]], sizes: Mapping[str, Sizes], supplies: Mapping[str, Supply]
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


def _program(method: Method, sizes: Sizes, supply: Supply) -> str | None:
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
    return method.predict(fit_with_pool(method, support, jax.random.key(0), Queries(query)), query)


def _is_users(method: Method) -> bool:
    return type(method).__module__.partition(".")[0] != _LIBRARY.name


@functools.cache
def _library_hash() -> str:
    paths = sorted(path for package in _PACKAGES_IN_PROGRAMS for path in (_LIBRARY / package).rglob("*.py"))
    return _hash(b"".join(path.read_bytes() for path in paths))


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_HASH_LENGTH]
