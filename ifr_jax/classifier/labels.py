"""A user's labels: checked, numbered, matched with a classifier's, and turned into captions and folder names."""

import collections
import itertools
import logging
import math
import numbers
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ifr_jax.backbones.text import caption
from ifr_jax.data.dataset import alike_groups, compose_accents, is_continuous, loose_key
from ifr_jax.data.sources.listing import is_hidden
from ifr_jax.errors import InputError, first_few
from ifr_jax.text import label_key

UNKNOWN = -1
MAX_NAME_BYTES = 200  # Most filesystems allow 255, and a number may follow.

_UNSAFE = re.compile(r'[\x00-\x1f\x7f/\\<>:"|?*]|[. ]\Z')  # On some system, at least.
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com[0-9]|lpt[0-9])(\..*)?", re.IGNORECASE)
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # As Python writes one that fits in 64 bits.
_MISSING = "Some labels are missing or NaN; label those images, or leave them out."
_MISSING_VALUES = frozenset({"", "nan", "NaN", "<NA>", "NaT", "N/A", "#N/A"})  # Also after `astype(str)`.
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
    if any(str(label).strip() in _MISSING_VALUES or label is None for label in plain):
        raise InputError(_MISSING)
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


def encode_labels(labels: list[Any]) -> tuple[tuple[Any, ...], np.ndarray]:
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
    return tuple(distinct), np.array([places[label] for label in labels], np.int32)


def refuse_alike(labels: Iterable[Any]) -> None:
    """Refuses two labels that are spellings of one class, since either might be the one to answer with."""
    for group in alike_groups(labels, lambda label: label_key(str(label))):
        raise InputError(
            f"The labels {' and '.join(map(ascii, group))} may be one class; spell them the same if they are, "
            "and number the classes if they are not."
        )


def as_classes(labels: list[Any]) -> np.ndarray:
    """Returns labels as an array that gives them back unchanged. NumPy alone would turn [1, "a"] into text."""
    if {type(label) for label in labels} in ({str}, {int}, {float}, {bool}) and np.array(labels).tolist() == labels:
        return np.array(labels)
    return np.fromiter(labels, object, len(labels))


def find_classes(labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """Returns each label's place in `classes`: as it is, as text, as a folder's name, or as the only one like it."""
    found = np.full(len(labels), UNKNOWN)
    attempts: list[tuple[Sequence[Any], Callable[[Any], Any]]] = [
        (classes, lambda label: label),
        (classes, str),
        (folder_names(classes), str),
        (classes, loose_key),
    ]
    for names, spelling in attempts:
        places = collections.defaultdict(list)
        for place, known in enumerate(names):
            places[spelling(known)].append(place)
        for index in np.flatnonzero(found == UNKNOWN).tolist():
            if len(matches := places[spelling(labels[index])]) == 1:
                found[index] = matches[0]
    return found


def class_numbers(labels: Sequence[Any], classes: Sequence[Any]) -> np.ndarray:
    """Like `find_classes`. A label that is not found gets `UNKNOWN`, with a warning. If none is, that is an error."""
    found = find_classes(labels, classes)
    unknown = [labels[index] for index in np.flatnonzero(found == UNKNOWN).tolist()]
    problem = f"The classifier has no label {_listed(unknown)}. Its labels are {_listed(classes)}"
    if unknown and len(unknown) == len(labels):
        raise InputError(f"{problem}; give those.")
    if unknown:
        _log.warning("%s. So %d of %d images count as wrong.", problem, len(unknown), len(labels))
    return found


def match_added_labels(added: Sequence[Any], classes: Sequence[Any], are_from_files: bool) -> list[Any]:
    """Replaces each added label by the class that it equals, or is another spelling or the folder's name of.

    Files hold only text, so if the classes are integers, a new label that spells an integer is taken for that.
    """
    added = as_integers_among(added, classes) if are_from_files else added
    spellings = dict(zip(folder_names(classes), classes, strict=True))
    spellings |= {str(label): label for label in classes} | {label: label for label in classes}
    by_key = collections.defaultdict(list)
    for label in classes:
        by_key[label_key(str(label))].append(label)

    def match(label: Any) -> Any:
        if label in spellings or str(label) in spellings:
            return spellings.get(label, spellings.get(str(label)))
        alike = by_key[label_key(str(label))]
        if len(alike) > 1:
            raise InputError(f"The label {label!r} could be any of the classes {_listed(alike)}; spell it as one is.")
        return alike[0] if alike else label

    return list(map(match, added))


def as_integers_among(texts: Sequence[str], classes: Sequence[Any]) -> list[Any]:
    """Returns each text as the integer that it spells, if it does and if the classes are integers."""
    are_integers = classes and all(type(label) is int for label in classes)
    return [int(text) if are_integers and _INTEGER.fullmatch(text) else text for text in texts]


def _listed(labels: Iterable[Any]) -> str:
    distinct = list(dict.fromkeys(labels))
    more = f" and {len(distinct) - _MAX_LISTED:,} more" if len(distinct) > _MAX_LISTED else ""
    return ", ".join(map(repr, distinct[:_MAX_LISTED])) + more


def checked_names(names: Any) -> bool | dict[Any, str]:
    """Returns a classifier's `names` as a bool or a dictionary, or refuses it."""
    if isinstance(names, bool | np.bool_):
        return bool(names)
    if not (isinstance(names, Mapping) and all(isinstance(text, str) and text.strip() for text in names.values())):
        raise InputError(f"names must be True, False or a mapping from labels to words, not {names!r}.")
    return dict(zip(as_list(list(names)), map(str, names.values()), strict=True))


def captions(labels: Sequence[Any], names: bool | Mapping[Any, str]) -> list[str]:
    """Returns a sentence for each class, around its label or the name that the mapping gives in its place."""
    given = names if isinstance(names, Mapping) else {}
    if unknown := [repr(label) for label in given if label not in labels]:
        known = first_few(list(map(repr, labels)))
        raise InputError(f"names has {first_few(unknown)}, but no class has such a label; the labels are {known}.")
    return [caption(label, given.get(label)) for label in labels]


def folder_names(labels: Sequence[Any]) -> list[str]:
    """Returns a folder name for each label: valid and distinct on every system, and not hidden from `fit`.

    It is the label's text, where that will do. Other characters are written as in a URL, so `a/b` becomes `a%2Fb`.
    """
    texts, names, taken = list(map(str, labels)), {}, set()
    for place in sorted(range(len(texts)), key=lambda place: _safe(texts[place]) != texts[place]):
        safe = _safe(texts[place])
        candidates = itertools.chain([safe], (f"{safe} ({number})" for number in itertools.count(2)))
        names[place] = next(name for name in candidates if _folded(name) not in taken)
        taken.add(_folded(names[place]))
    return [names[place] for place in range(len(texts))]


def _safe(text: str) -> str:
    shortened = text.encode(errors="backslashreplace")[:MAX_NAME_BYTES].decode(errors="ignore")
    name = _UNSAFE.sub(lambda match: _escaped(match[0]), shortened) or "%"
    if is_hidden(name) or _WINDOWS_DEVICE.fullmatch(name):
        name = _escaped(name[0]) + name[1:]
    return name if len(name.encode()) <= MAX_NAME_BYTES else _safe(name[:-1])


def _escaped(character: str) -> str:
    return f"%{ord(character):02X}"


def _folded(name: str) -> str:
    """Returns a form in which two names are equal if Windows or macOS would take them for one."""
    return compose_accents(name).casefold()
