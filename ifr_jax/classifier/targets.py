"""From the labels that a user gives to class numbers, and back."""

import collections
import logging
import math
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ifr_jax.data.labels import comparable, is_continuous, may_be_missing
from ifr_jax.errors import InputError, first_few

UNKNOWN = -1

_MISSING = "Some labels are missing or NaN; label those images, or leave them out."
_NOT_A_LIST = "Give the labels as a list or a one-dimensional array, with one for each image."
_MAX_LISTED = 20

_log = logging.getLogger(__name__)


def as_list(labels: Any) -> list[Any]:
    """Returns a sequence, an array or a column of labels as a list of Python's own values."""
    is_sequence = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Mapping | Set)
    if not is_sequence or getattr(labels, "ndim", 1) not in (1, 2):
        raise InputError(_NOT_A_LIST)
    if np.ma.is_masked(labels) or (hasattr(labels, "isna") and np.any(labels.isna())):
        raise InputError(_MISSING)
    if hasattr(labels, "columns"):
        labels = labels.to_numpy()
    rows = labels.tolist() if hasattr(labels, "tolist") else list(labels)
    if rows and all(isinstance(row, list) and len(row) == 1 for row in rows):
        from sklearn.exceptions import DataConversionWarning  # Prediction does without this slow import.

        message = "A column-vector y was passed when a 1d array was expected; its one column is used."
        warnings.warn(message, DataConversionWarning, stacklevel=4)
        rows = [label for (label,) in rows]
    plain = [_plain(row) for row in rows]
    try:
        hash(tuple(plain))
    except TypeError as error:
        raise InputError(f"Labels must be hashable ({error}); use text, numbers or tuples.") from error
    if any(not isinstance(label, str) and str(label) in ("nan", "<NA>", "NaT") for label in plain):
        raise InputError(_MISSING)
    if marked := [f"number {index} ({label!r})" for index, label in enumerate(plain) if may_be_missing(label)]:
        _log.warning("These labels may stand for a missing one, but count as a class: %s.", first_few(marked))
    return plain


def _plain(label: Any) -> Any:
    """Takes a value out of any library's array. Two tensors with one value would otherwise be two labels."""
    if isinstance(label, list) or math.prod(getattr(label, "shape", ())) != 1:
        raise InputError(f"{_NOT_A_LIST} Each must be one hashable value; of one-hot rows, give the argmax.")
    if type(label) is tuple:
        return tuple(map(_plain, label))
    if hasattr(label, "shape"):
        return (label if hasattr(label, "item") else np.asarray(label)).item()
    return label


def encode_labels(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct labels, sorted if they can be, and each label's place among them."""
    counts = collections.Counter(labels)
    if all(isinstance(label, numbers.Real) for label in counts) and is_continuous(counts):
        raise InputError(
            "Unknown label type: continuous. The labels are fractions, most of them on one image alone, as for a "
            "regression; give classes, or give these as text if they are classes."
        )
    try:
        distinct = sorted(counts)
    except TypeError:
        distinct = sorted(counts, key=repr)
    places = {label: place for place, label in enumerate(distinct)}
    return as_classes(distinct), np.array([places[label] for label in labels], np.int32)


def as_classes(labels: list[Any]) -> np.ndarray:
    """Returns labels as an array that gives them back unchanged. NumPy alone would turn [1, "a"] into text."""
    if {type(label) for label in labels} in ({str}, {int}, {float}, {bool}) and np.array(labels).tolist() == labels:
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def class_numbers(labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """Finds each label among a classifier's: as it is, or as text, or else as the only one that it is comparable to.

    A label that is not found gets `UNKNOWN`, with a warning. If none is found, that is an error.
    """
    found = np.full(len(labels), UNKNOWN)
    for spelling in (lambda label: label, str, comparable):
        places = collections.defaultdict(list)
        for place, known in enumerate(classes):
            places[spelling(known)].append(place)
        for index in np.flatnonzero(found == UNKNOWN).tolist():
            if len(matches := places[spelling(labels[index])]) == 1:
                found[index] = matches[0]

    unknown = [labels[index] for index in np.flatnonzero(found == UNKNOWN).tolist()]
    problem = f"The classifier has no label {_listed(unknown)}. Its labels are {_listed(classes)}"
    if unknown and len(unknown) == len(labels):
        raise InputError(f"{problem}; give those.")
    if unknown:
        _log.warning("%s. So %d of %d images count as wrong.", problem, len(unknown), len(labels))
    return found


def _listed(labels: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(labels))
    more = f" and {len(distinct) - _MAX_LISTED:,} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(map(repr, distinct[:_MAX_LISTED])) + more
