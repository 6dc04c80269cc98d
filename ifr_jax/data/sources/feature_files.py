"""Files of features: those that `ifr embed` writes, and those from any framework, which `evaluate` reads.

## The file of `ifr embed`

It is a `.npz` file that `np.load` reads without pickle. It appears whole or not at all, and replaces only an empty file
or an unchanged one from `ifr embed`, unless `--overwrite` is given.

| Array | Contents |
|---|---|
| `features` | The pooled vectors [N, D], in float32 |
| `paths` | Text [N]: each image's path from the source's folder, or its place in a file of records |
| `labels` | Text [N], if the source has labels. The rows then go class after class |
| `ifr_jax` | One JSON text with the settings, and any groups or graph from which episodes are drawn |

## Evaluating given features

A `.npz`, `.safetensors`, `.pt` or `.pth` file is a dataset if it has `features` and `labels`; the last two formats need
PyTorch. The features are floating-point vectors [N, D] or maps [N, H, W, C], and are held in memory. The labels are
whole numbers, text or bytes. Classes are numbered in the order of their first rows, so the episodes depend on the order
of the rows.

`ifr train --config=meta_features` trains on such files too.

Methods that pool run on either form, and so does `pyramid`, though without the earlier stages that it reads of images.
`fewture` and `frn` need maps. Methods that need views or images are refused, and the default `methods` include `ifr`,
so name your own.

No backbone is loaded, so its settings are refused unless they are the defaults or those that `ifr embed` was given.
Files of different widths can run together, but files and images cannot. A work folder refuses a file that has changed.

Values that are not finite, integer features, and shapes that look like images or like maps with their channels first
are refused before anything runs. So are labels that are one-hot, fractional, missing, or two spellings of one class.
"""

import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ifr_jax.data.dataset import Dataset, alike_groups, is_no_label
from ifr_jax.data.sources import is_path
from ifr_jax.data.sources.options import split_options, without_options
from ifr_jax.errors import InputError, first_few
from ifr_jax.legacy.results import embedded_features
from ifr_jax.storage.arrays import is_array_file, read_arrays
from ifr_jax.storage.formats import Format
from ifr_jax.text import label_key

FEATURES, LABELS, PATHS, NOTES = "features", "labels", "paths", "ifr_jax"

_FORMAT = Format("features", 1, f"Save the file without the array `{NOTES}`.")

_MAX_COLOURS = 4
_MAX_ASPECT_RATIO = 4  # Of a map. Beyond it, one of the sides is taken to be the channels.
_MAX_VALUE = 1e15  # The sum of a row's squares must stay within float32.
_UNLABELLED = "-1"  # As scikit-learn marks it.


class Notes(NamedTuple):
    """What `ifr embed` keeps beside the arrays, as JSON.

    Attributes:
        settings: The backbone's name, image_size and pooling, and the split, by the keys of `evaluate`; and the
            `weights_sha256`.
        saw_imagenet: Whether the backbone was trained on all of ImageNet, or None if that is unknown.
        classes: The class names, in the order in which `groups` and `nodes` number them; empty without those.
        groups, nodes: As in `Dataset`, but a group is the (start, stop) of its range.
    """

    settings: Mapping[str, Any] = {}
    saw_imagenet: bool | None = False
    classes: Sequence[str] = ()
    groups: Mapping[str, Sequence[int]] = {}
    nodes: Mapping[str, Sequence[int]] = {}

    def with_structure_of(self, dataset: Dataset) -> "Notes":
        """Adds the dataset's groups and graph, so that the file gives the same episodes as the images."""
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
        rows: For each image of the dataset, its row in `features`.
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
    features = _checked_features(arrays[FEATURES], path)
    notes = _read_notes(arrays[NOTES], path) if NOTES in arrays else Notes()
    classes = _rows_by_class(arrays[LABELS], len(features), path)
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
        return Notes(**embedded_features(_FORMAT.upgrade(content, content.pop("format_version"), path)))
    except InputError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"In {path}, `{NOTES}` is not as `ifr embed` wrote it. {_FORMAT.remedy}") from error


def _checked_features(features: np.ndarray, source: str) -> np.ndarray:
    """Returns vectors [N, D] or maps [N, H, W, C] in float32, and refuses whatever else these may be."""
    found = f"In {source}, `features` has shape {list(features.shape)} and type {features.dtype}"
    if features.ndim not in (2, 4) or not features.size:
        raise InputError(f"{found}; give vectors [N, D] or maps [N, H, W, C], and pool any tokens first.")
    if features.ndim == 4:
        _, height, width, channels = features.shape
        is_oblong = max(height, width) > _MAX_ASPECT_RATIO * min(height, width)
        is_channels_first = is_oblong or height != width == channels
        if (height if is_channels_first else channels) <= _MAX_COLOURS:
            raise InputError(f"{found}, as images do; give a backbone's features, which `ifr_jax.embed` computes.")
        if is_channels_first:
            raise InputError(f"{found}, as maps [N, C, H, W] do; move the channels last, or pool to [N, D].")
    if not jnp.issubdtype(features.dtype, jnp.floating):
        raise InputError(f"{found}; if these are features and not pixels, convert them to float32.")

    with np.errstate(over="ignore", invalid="ignore"):
        features = features.astype(np.float32, copy=False)
        within_row = tuple(range(1, features.ndim))
        is_usable = np.maximum(features.max(within_row), -features.min(within_row)) <= _MAX_VALUE
    if rows := np.flatnonzero(~is_usable).tolist():
        raise InputError(
            f"In {source}, `features` holds NaN, infinity or values beyond {_MAX_VALUE:g} in rows {first_few(rows)}; "
            "compute those again, or remove them."
        )
    return features


def _rows_by_class(labels: np.ndarray, num_rows: int, source: str) -> dict[str, list[int]]:
    """Returns each class's rows, by its name. Classes come in the order of their first rows."""
    if not labels.ndim or labels.shape[1:] not in ((), (1,)):
        raise InputError(
            f"In {source}, `labels` has shape {list(labels.shape)}; "
            "give one label for each row, and of one-hot rows their argmax."
        )
    if len(labels) != num_rows:
        raise InputError(f"{source} has {num_rows:,} rows of features and {len(labels):,} labels; give one for each.")

    classes: dict[str, list[int]] = {}
    for row, name in enumerate(_as_names(labels.ravel(), source)):
        classes.setdefault(name, []).append(row)
    if alike := alike_groups(classes, label_key):
        raise InputError(f"In {source}, the labels {alike[0]} may be one class; spell them the same, or number them.")
    is_marked = _UNLABELLED in classes and "0" in classes  # As scikit-learn marks rows without a label.
    if missing := [name for name in classes if is_no_label(name) or name == "nan"] + [_UNLABELLED] * is_marked:
        raise InputError(f"In {source}, the label {missing[0]!r} may mean none; remove those rows, or rename it.")
    return classes


def _as_names(labels: np.ndarray, source: str) -> list[str]:
    if labels.dtype.kind == "S":
        return [label.decode(errors="backslashreplace") for label in labels.tolist()]
    if labels.dtype.kind in "Ubiu":
        return list(map(str, labels.tolist()))
    if not jnp.issubdtype(labels.dtype, jnp.floating):
        raise InputError(f"In {source}, `labels` has type {labels.dtype}; give whole numbers or text.")
    numbers = labels.astype(float).tolist()
    if odd := [f"{number:g} in row {row}" for row, number in enumerate(numbers) if not number.is_integer()]:
        raise InputError(f"In {source}, `labels` holds {first_few(odd)}; give whole numbers or text.")
    return [str(int(number)) for number in numbers]
