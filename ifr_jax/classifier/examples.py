"""A classifier's table of examples: one row for each labelled image, which is known by its content.

A classifier is a fit of this table, so adding, relabelling and removing change rows, and need no old image.
"""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ifr_jax.classifier.similarity import first_copies, unit_rows
from ifr_jax.errors import InputError, first_few
from ifr_jax.features.signatures import DIGEST_BYTES, THUMBNAIL_SIZE
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.storage.arrays import Tensors

NO_DIGEST = bytes(DIGEST_BYTES)
"""That of a row which was stored without one. Such an image is known by its pooled features."""

NO_GROUP = bytes(8)

_SAME_COSINE = 1 - 1e-9  # Rounding alone parts two such vectors.
_COMPARED_AT_ONCE = 1000
_THUMBNAIL_SHAPE = (THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3)
_NO_THUMBNAIL = bytes(THUMBNAIL_SIZE**2 * 3)

_log = logging.getLogger(__name__)


class Example(NamedTuple):
    """One labelled image. Its features are the row of the same number in the model's arrays.

    Attributes:
        digest, sketch: Its `Signature`.
        is_guess: Whether a classifier gave the label, and no person is known to have checked it.
        path: What messages call it, if that is known.
        thumbnail: The bytes of a small RGB copy, if it was stored with one or has no file that could be read again.
        group: A hash of the name of its sitting, if the user gave one.
    """

    label: Any
    digest: bytes
    sketch: bytes
    is_guess: bool = False
    path: str | None = None
    thumbnail: bytes | None = None
    group: bytes = NO_GROUP

    @property
    def name(self) -> str:
        return self.path or f"an earlier image of {self.label}"


Rows = dict[int, Example]
"""Some examples, each under the number of its row of features."""


def merge(old: Rows, new: Rows) -> Rows:
    """Returns one row for each distinct image. A newer label replaces an older, but no guess replaces a person's.

    Two labels for one image among the new rows are refused, since nothing says which is meant.
    """
    given = _distinct(new)
    old_labels = {example.digest: example for example in old.values()}
    standing = {
        row: example
        for row, example in given.items()
        if not (example.is_guess and example.digest in old_labels and not old_labels[example.digest].is_guess)
    }
    known = [(old_labels[example.digest], example) for example in standing.values() if example.digest in old_labels]
    if changed := [f"{now.name} from {was.label} to {now.label}" for was, now in known if was.label != now.label]:
        _log.info("Relabelled %d of the classifier's images: %s.", len(changed), first_few(changed))
    if num_same := len(given) - len(standing) + len(known) - len(changed):
        _log.info("The classifier has %d of these images already, and keeps each once.", num_same)
    replaced = {example.digest for example in standing.values()}
    for row, example in standing.items():
        if example.group == NO_GROUP and example.digest in old_labels:
            standing[row] = example._replace(group=old_labels[example.digest].group)
    return {row: example for row, example in old.items() if example.digest not in replaced} | standing


def _distinct(rows: Rows) -> Rows:
    """Keeps the first row of each image, or the first that a person labelled."""
    firsts: dict[bytes, int] = {}
    clashes = []
    for row, example in sorted(rows.items(), key=lambda item: item[1].is_guess):
        first = rows[firsts.setdefault(example.digest, row)]
        if first.label != example.label and not example.is_guess:
            clashes.append(f"{first.name} is {first.label}, and its copy {example.name} is {example.label}")
    if clashes:
        raise InputError(f"An image can have only one label, but {first_few(clashes, '; ')}. Remove the wrong copies.")
    return {row: rows[row] for row in firsts.values()}


def identified(rows: Rows, vectors: np.ndarray, digests: Sequence[bytes], their_vectors: np.ndarray) -> Rows:
    """Gives each row that has no digest that of an image with the same pooled features, if one of these has them."""
    unknown = np.array([row for row, example in rows.items() if example.digest == NO_DIGEST], int)
    if not (len(unknown) and len(digests)):
        return rows
    found, directions = dict(rows), unit_rows(their_vectors.astype(float))
    for some in runs_of(unknown, _COMPARED_AT_ONCE):
        for row, cosines in zip(some.tolist(), unit_rows(vectors[some].astype(float)) @ directions.T, strict=True):
            if cosines.max() > _SAME_COSINE:
                found[row] = rows[row]._replace(digest=digests[cosines.argmax()])
    return found


def copies_among(examples: Sequence[Example]) -> np.ndarray:
    """Returns for each example the number of the first that looks the same."""
    numbers: dict[Any, int] = {}
    labels = np.array([numbers.setdefault(example.label, len(numbers)) for example in examples], int)
    return first_copies(_stack([example.sketch for example in examples], "<f4"), labels) if examples else labels


def as_arrays(examples: Sequence[Example]) -> dict[str, np.ndarray]:
    """Returns the columns to store, apart from labels and paths. An image without a thumbnail gets a black one."""
    columns = {
        "digests": _stack([example.digest for example in examples], "u1"),
        "sketches": _stack([example.sketch for example in examples], "<f4"),
        "is_guess": np.array([example.is_guess for example in examples]),
    }
    if any(example.group != NO_GROUP for example in examples):
        columns["groups"] = _stack([example.group for example in examples], "u1")
    if any(example.thumbnail for example in examples):
        thumbnails = _stack([example.thumbnail or _NO_THUMBNAIL for example in examples], "u1")
        columns["thumbnails"] = thumbnails.reshape(-1, *_THUMBNAIL_SHAPE)
    return columns


def from_arrays(columns: Tensors, classes: Sequence[Any], paths: Sequence[str | None] | None) -> tuple[Example, ...]:
    """Undoes `as_arrays`. The column `labels` has each image's place among the classes."""
    thumbnails = columns.get("thumbnails")
    return tuple(
        Example(
            label=classes[number],
            digest=columns["digests"][row].tobytes(),
            sketch=columns["sketches"][row].tobytes(),
            is_guess=bool(columns["is_guess"][row]),
            path=paths[row] if paths else None,
            thumbnail=thumbnails[row].tobytes() if thumbnails is not None and thumbnails[row].any() else None,
            group=columns["groups"][row].tobytes() if "groups" in columns else NO_GROUP,
        )
        for row, number in enumerate(columns["labels"])
    )


def _stack(rows: Sequence[bytes], dtype: str) -> np.ndarray:
    return np.frombuffer(b"".join(rows), dtype).reshape(len(rows), -1)
