"""From the labels that a user gives to class numbers, and back."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np

from ifr_jax.errors import InputError

_MISSING = "Some labels are missing or NaN; label those images, or leave them out."


def as_list(labels: Any) -> list[Any]:
    """Returns a sequence or an array of labels as a list, and refuses anything else."""
    is_sequence = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Mapping | Set)
    if not is_sequence or getattr(labels, "ndim", 1) != 1:
        raise InputError("Give the labels as a list or a one-dimensional array, with one for each image.")
    if hasattr(labels, "isna") and labels.isna().any():
        raise InputError(_MISSING)
    return labels.tolist() if hasattr(labels, "tolist") else list(labels)


def encode_labels(labels: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the distinct labels, sorted if they can be, and each label's place among them."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in labels]
    try:
        distinct = list(dict.fromkeys(labels))
    except TypeError as error:
        raise InputError(f"Labels must be hashable ({error}); use text, numbers or tuples.") from error
    if any(not isinstance(label, str) and str(label) in ("nan", "<NA>", "NaT") for label in distinct):
        raise InputError(_MISSING)
    try:
        distinct = sorted(distinct)
    except TypeError:
        distinct = sorted(distinct, key=repr)
    places = {label: place for place, label in enumerate(distinct)}
    return as_classes(distinct), np.array([places[label] for label in labels], np.int32)


def as_classes(labels: list[Any]) -> np.ndarray:
    """Returns labels as an array that gives them back unchanged. NumPy alone would turn [1, "a"] into text."""
    if {type(label) for label in labels} in ({str}, {int}, {float}, {bool}) and np.array(labels).tolist() == labels:
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))
