"""A search over hyperparameters: every point of a grid runs on validation data, and only the best on the test data."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.backbones.joint import shareable_name
from ifr_jax.core.method import Method
from ifr_jax.data.sources.feature_files import is_feature_file, open_feature_file
from ifr_jax.errors import InputError, check_choice
from ifr_jax.evaluation.config import EvalConfig
from ifr_jax.evaluation.results import DIVERGED, format_values
from ifr_jax.evaluation.schedule import open_source
from ifr_jax.features.decoding import content_hash
from ifr_jax.fields import settings_of
from ifr_jax.methods.registry import named_methods
from ifr_jax.runtime.devices import in_threads, num_readers

_MAX_POINTS = 1000
_MAX_COMPARED = 200_000  # Of a dataset's images, evenly spaced.
_MAX_SHARED = 0.01  # Public datasets have a few duplicates between their splits.

_log = logging.getLogger(__name__)


class Search(NamedTuple):
    """The two runs that a config with a grid stands for.

    Attributes:
        validation: The run of every point on the validation data.
        test: The run on the test data, with its methods as they are before the choice.
        points: For each searched method, the fields' values at each point, by the name that the point runs under.
    """

    validation: EvalConfig
    test: EvalConfig
    points: Mapping[str, Mapping[str, Mapping[str, Any]]]

    @property
    def test_of_every_point(self) -> EvalConfig:
        """The test with every point in place of its method. It is never run, but checked before the choice is known."""
        others = {name: method for name, method in self.test.methods.items() if name not in self.points}
        return dataclasses.replace(self.test, methods={**others, **self.validation.methods})

    def test_of_best(self, summary: Mapping[str, Any]) -> EvalConfig:
        """Returns the test of the best points, given the validation's summary. Of equally good ones, the first wins."""
        accuracy, methods, searches = summary["average"]["accuracy"], dict(self.test.methods), {}
        results = [own["accuracy"] for own in summary["results"].values()]
        diverged = {point for own in results for point in own if DIVERGED in own[point].get("paths", ())}
        for name, points in self.points.items():
            if not (stable := [point for point in points if point not in diverged]):
                raise InputError(f"Every point in the grid of {name} diverged; try lower learning rates or scales.")
            best = max(stable, key=lambda point: accuracy[point]["mean"])
            methods[name] = self.validation.methods[best]
            tried = [{"values": own, **accuracy[point], DIVERGED: point in diverged} for point, own in points.items()]
            searches[name] = {"chosen": points[best], "validation": list(summary["results"]), "points": tried}
        return dataclasses.replace(self.test, methods=methods, searches=searches)


def plan_search(config: EvalConfig) -> Search:
    """Checks a config's grid and its validation data, and returns the runs."""
    points, tried = {}, dict[str, Method]()
    for name, axes in (config.grid or {}).items():
        check_choice("method in the grid:", name, config.methods)
        if any(name in own for own in config.per_dataset.values()):
            raise InputError(f"Method {name} has both a grid and settings for single datasets; leave out one of them.")
        points[name] = _points(name, config.methods[name], axes)
        tried |= {point: config.methods[name].replace(**values) for point, values in points[name].items()}

    test = dataclasses.replace(config, grid=None, validation={})
    datasets = config.validation or config.datasets
    validation = dataclasses.replace(
        test,
        datasets=datasets,
        split="test" if all(map(is_feature_file, datasets.values())) else "valid",  # A file is read whole.
        methods=named_methods(tried),
        per_dataset={},
        steps=(),
        keep_predictions=False,
        is_search=True,
        workdir=config.workdir and config.workdir / "validation",
    )
    _check_same_features([*test.datasets.values(), *datasets.values()])
    _check_apart(validation, test)
    return Search(validation, test, points)


def _points(name: str, method: Method, axes: Any) -> dict[str, dict[str, Any]]:
    """Returns every combination of a method's values, under a name such as `url learning_rate=0.1`."""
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


def _check_same_features(locations: Sequence[str]) -> None:
    """Refuses images beside files of features, and files that `ifr embed` made in different ways."""
    given = [location for location in locations if is_feature_file(location)]
    if 0 < len(given) < len(locations):
        raise InputError("The datasets and the validation data must both be images, or both be files of features.")
    notes = {location: open_feature_file(location).notes.settings for location in given}
    backbone = "weights_sha256" if all("weights_sha256" in own for own in notes.values()) else "backbone"
    for key in (backbone, "image_size", "pooling", "preprocessing"):
        values: dict[Any, str] = {
            shareable_name(str(own[key])): location for location, own in notes.items() if key in own
        }
        if len(values) > 1:
            raise InputError(f"{' and '.join(values.values())} differ in their {key}; embed them in the same way.")


def _check_apart(validation: EvalConfig, test: EvalConfig) -> None:
    """Refuses validation data that shares more than a trace of its images with the test data."""

    def hashes(location: str, split: str) -> set[bytes]:
        dataset = open_source(location, split, test.cache_dir)
        images = np.linspace(0, dataset.num_images - 1, min(dataset.num_images, _MAX_COMPARED)).round().astype(int)
        return set(in_threads(lambda image: content_hash(dataset.read(image)), images.tolist(), num_readers()))

    in_test = set[bytes]().union(*(hashes(location, test.split) for location in test.datasets.values()))
    for location in validation.datasets.values():
        own = hashes(location, validation.split)
        shared = len(own & in_test)
        if shared > _MAX_SHARED * min(len(own), len(in_test)):
            raise InputError(
                f"The grid would be chosen on images of {location} that are also tested; set validation to other "
                "datasets, or test on one that has a split named valid."
            )
        if shared:
            _log.warning("The test data has at least %d of the images of %s.", shared, location)
