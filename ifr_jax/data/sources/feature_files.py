"""Files of features: those that `ifr embed` writes, and those from any framework, which `evaluate` reads.

## The file of `ifr embed`

It is a `.npz` file that `np.load` reads without pickle. It appears whole or not at all, and replaces only an empty file
or another from `ifr embed`.

| Array | Contents |
|---|---|
| `features` | The pooled vectors [N, D], in float32 |
| `paths` | Text [N]: each image's path, or its place in a file of records |
| `labels` | Text [N], if the source has labels. The rows then go class after class |
| `ifr_jax` | One JSON text with the settings, and any groups or graph from which episodes are drawn |

## Evaluating given features

A `.npz`, `.safetensors`, `.pt` or `.pth` file is a dataset if it has `features` and `labels`; the last two formats need
PyTorch. The features are floating-point vectors [N, D] or maps [N, H, W, C], and are held in memory. The labels are
whole numbers, text or bytes. Classes are numbered in the order of their first rows, so the episodes depend on the order
of the rows.

Methods that pool run on either form, and so does `pyramid`, though without the earlier stages that it reads of images.
`fewture` needs maps. Methods that need views or images are refused, and the default `methods` include `ifr`, so name
your own.

No backbone is loaded, so its settings are refused unless they are the defaults or those that `ifr embed` was given.
Files of different widths can run together, but files and images cannot. A work folder refuses a file that has changed.

Values that are not finite, one-hot or fractional labels, integer features, and shapes that look like images or like
maps with their channels first are all refused before anything runs.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.data.dataset import Dataset
from ifr_jax.data.sources.feature_arrays import rows_by_class, validate_given_features
from ifr_jax.data.sources.locations import is_path
from ifr_jax.data.sources.source_options import split_options, without_options
from ifr_jax.errors import InputError, first_few
from ifr_jax.storage.array_files import is_array_file, read_arrays
from ifr_jax.storage.formats import Format

FEATURES, LABELS, PATHS, NOTES = "features", "labels", "paths", "ifr_jax"

_FORMAT = Format("features", f"Save the file without the array `{NOTES}`.")


class Notes(NamedTuple):
    """What `ifr embed` keeps beside the arrays, as JSON.

    Attributes:
        settings: The backbone's name, image_size and pooling, and the split, by the keys of `evaluate`.
        saw_imagenet: Of the backbone.
        classes: The names of those that the next two number, if there are any.
        groups, nodes: As in `Dataset`, but a group is its first class and the one after its last.
    """

    settings: Mapping[str, Any] = {}
    saw_imagenet: bool = False
    classes: Sequence[str] = ()
    groups: Mapping[str, Sequence[int]] = {}
    nodes: Mapping[str, Sequence[int]] = {}

    def with_structure_of(self, dataset: Dataset) -> "Notes":
        """Adds what the sampler reads of a dataset besides its labels."""
        return self._replace(
            classes=list(dataset.class_sizes) if dataset.groups or dataset.nodes else (),
            groups={name: (span.start, span.stop) for name, span in dataset.groups.items()},
            nodes={name: list(map(int, leaves)) for name, leaves in dataset.nodes.items()},
        )

    def as_array(self) -> np.ndarray:
        return np.array(json.dumps({"format_version": _FORMAT.version, **self._asdict()}))


class FeatureFile(NamedTuple):
    """A dataset whose images are rows of features.

    Attributes:
        dataset: An image's bytes are those of its features.
        features: Vectors [N, D] or maps [N, H, W, C], in float32 and in the file's order.
        rows: Where each of the dataset's images is among them.
    """

    dataset: Dataset
    features: np.ndarray
    rows: np.ndarray
    notes: Notes


def is_feature_file(location: str) -> bool:
    """Tells whether what `locate` returned names features, and not images."""
    return is_path(location) and is_array_file(without_options(location))


def open_feature_file(location: str) -> FeatureFile:
    """Reads the whole file, and refuses one that cannot be evaluated."""
    path, options = split_options(location)
    options.refuse_all_but((), path, "given features")
    names, arrays = read_arrays(path, (FEATURES, LABELS, NOTES))
    if missing := [f"`{name}`" for name in (FEATURES, LABELS) if name not in arrays]:
        raise InputError(
            f"{path} has no array named {' or '.join(missing)} (it has {first_few(names) or 'no named arrays'}); "
            "save both under those names, or embed labelled images."
        )
    features = validate_given_features(arrays[FEATURES], path)
    notes = _read_notes(arrays[NOTES], path) if NOTES in arrays else Notes()
    classes = rows_by_class(arrays[LABELS], len(features), path)
    if notes.classes:
        if set(notes.classes) != set(classes):
            raise InputError(f"{path} has other classes than `ifr embed` noted the groups of. {_FORMAT.remedy}")
        classes = {name: classes[name] for name in notes.classes}

    rows = np.array(list(itertools.chain.from_iterable(classes.values())))
    split = notes.settings.get("split", "test")
    dataset = Dataset(
        layout=f"given features {list(features.shape)}" + ("" if split == "test" else f", embedded with split={split}"),
        class_sizes={name: len(own) for name, own in classes.items()},
        read=lambda image: features[rows[image]].tobytes(),
        locate=lambda image: f"row {rows[image]} of {path}",
        groups={name: range(*ends) for name, ends in notes.groups.items()},
        nodes=notes.nodes,
    )
    return FeatureFile(dataset, features, rows, notes)


def _read_notes(array: np.ndarray, path: str) -> Notes:
    try:
        content = json.loads(array.item())
        return Notes(**_FORMAT.upgrade(content, content.pop("format_version"), path))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"In {path}, `{NOTES}` is not as `ifr embed` wrote it. {_FORMAT.remedy}") from error
