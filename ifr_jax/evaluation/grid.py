"""A search over hyperparameters: every point runs on validation data, and only the best on the test data.

Checks that validation data is like the test data, and is not the test data.
"""

import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.core.method import Method
from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.config import locate_datasets
from ifr_jax.evaluation.results import format_values
from ifr_jax.evaluation.schedule import open_source
from ifr_jax.features.decoding import content_hash
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import named_methods
from ifr_jax.runtime.devices import in_threads, num_readers
from ifr_jax.storage.files import Location, as_path

_MAX_COMPARED = 5000  # Of a dataset's images, evenly spaced.
_MAX_SHARED = 0.01  # Public datasets have a few duplicates between their splits.

_log = logging.getLogger(__name__)


def check_same_features(locations: Sequence[str]) -> None:
    """Refuses images beside files of features, and files that `ifr embed` made in different ways."""
    given = [location for location in locations if is_feature_file(location)]
    if 0 < len(given) < len(locations):
        raise InputError("The datasets and the validation data must both be images, or both be files of features.")
    notes = {location: open_feature_file(location).notes.settings for location in given}
    for key in ("backbone", "image_size", "pooling"):
        values: dict[Any, str] = {own[key]: location for location, own in notes.items() if key in own}
        if len(values) > 1:
            raise InputError(f"{' and '.join(values.values())} differ in their {key}; embed them in the same way.")


def check_apart(
    tested: Sequence[str], test_split: str, validation: Sequence[str], split: str, cache_dir: Location | None
) -> None:
    """Refuses validation data that shares more than a trace of its images with the test data."""

    def hashes(location: str, split: str) -> set[bytes]:
        dataset = open_source(location, split, cache_dir)
        images = np.linspace(0, dataset.num_images - 1, min(dataset.num_images, _MAX_COMPARED)).round().astype(int)
        return set(in_threads(lambda image: content_hash(dataset.read(image)), images.tolist(), num_readers()))

    in_test = set[bytes]().union(*(hashes(location, test_split) for location in tested))
    for location in validation:
        own = hashes(location, split)
        shared = len(own & in_test)
        if shared > _MAX_SHARED * min(len(own), len(in_test)):
            raise InputError(
                f"The grid would be chosen on images of {location} that are also tested; set validation to other "
                "datasets, or test on one that has a split named valid."
            )
        if shared:
            _log.warning("The test data has at least %d of the images of %s.", shared, location)


FOLDER = "validation"

_MAX_POINTS = 1000

Arguments = dict[str, Any]
"""All those of `evaluate`, but for `grid` and `validation`."""


class Search(NamedTuple):
    """A run with a grid.

    Attributes:
        methods: All of the run's, before any choice.
        points: For each searched method, the fields' values at each point, by the name that the point runs under.
        validating: The arguments that run every point.
    """

    methods: Mapping[str, Method]
    points: Mapping[str, Mapping[str, Mapping[str, Any]]]
    validating: Arguments

    def stand_ins(self) -> dict[str, Method]:
        """Returns methods with which the test can be checked before the choice is known."""
        others = {name: method for name, method in self.methods.items() if name not in self.points}
        return others | self.validating["methods"]

    def choose(self, summary: Mapping[str, Any]) -> tuple[dict[str, Method], dict[str, Any]]:
        """Returns the methods to test, and their config's `searches`. Of equally good points, the first wins."""
        accuracy, methods, record = summary["average"]["accuracy"], dict(self.methods), {}
        for name, points in self.points.items():
            best = max(points, key=lambda point: accuracy[point]["mean"])
            methods[name] = self.validating["methods"][best]
            tried = [{"values": values, **accuracy[point]} for point, values in points.items()]
            record[name] = {"chosen": points[best], "validation": list(summary["results"]), "points": tried}
        return methods, record


def plan_search(arguments: Arguments, grid: Mapping[str, Any] | None, validation: Any) -> Search | None:
    """Checks a grid and its validation data. Without a grid there is no search."""
    if not grid:
        if validation:
            raise InputError("Validation data only serves to choose from a grid; give a grid, or leave it out.")
        return None
    methods = named_methods(arguments["methods"])
    for name in grid:
        check_choice("method in the grid:", name, methods)
        if any(name in own for own in (arguments["per_dataset"] or {}).values()):
            raise InputError(f"Method {name} has both a grid and settings for single datasets; leave out one of them.")
    points = {name: _points(name, methods[name], axes) for name, axes in grid.items()}
    tried = {point: methods[name].replace(**values) for name, own in points.items() for point, values in own.items()}

    tested = locate_datasets(arguments["datasets"])
    sources = locate_datasets(validation) if validation else tested
    split = "test" if all(map(is_feature_file, sources)) else "valid"  # A file holds one split, and is read whole.
    check_same_features([*tested, *sources])
    check_apart(tested, arguments["split"], sources, split, arguments["cache_dir"])
    workdir = None if arguments["workdir"] is None else as_path(arguments["workdir"]) / FOLDER
    changes = {"datasets": sources, "split": split, "methods": named_methods(tried), "workdir": workdir}
    return Search(methods, points, arguments | changes | {"per_dataset": None, "steps": (), "keep_predictions": False})


def _points(name: str, method: Method, axes: Any) -> dict[str, dict[str, Any]]:
    if not (isinstance(axes, Mapping) and axes):
        raise InputError(f"The grid of {name} must give values by field, as in {{'learning_rate': [0.1, 1.0]}}.")
    lists = {}
    for field, values in axes.items():
        check_choice(f"field in the grid of {name}:", field, settings_of(method))
        is_several = isinstance(values, Iterable) and not isinstance(values, str)
        lists[field] = np.asarray(values).tolist() if hasattr(values, "dtype") else list(values) if is_several else []
        if not (isinstance(lists[field], list) and lists[field]):
            raise InputError(f"The grid of {name} needs a list of values for {field}, not {values!r}.")
    if (count := math.prod(map(len, lists.values()))) > _MAX_POINTS:
        raise InputError(
            f"The grid of {name} has {count:,} points, and the most is {_MAX_POINTS:,}; give fewer values."
        )
    points = [dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())]
    return {f"{name} {format_values(point)}": point for point in points}
