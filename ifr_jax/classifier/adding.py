"""What it takes to fit again to a model's stored support, together with more images."""

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ifr_jax.classifier.copies import first_copies
from ifr_jax.classifier.familiarity import held_out_distances, unit_rows
from ifr_jax.classifier.folder_names import folder_names
from ifr_jax.classifier.model import Gallery, Model
from ifr_jax.core.readouts import IMAGES
from ifr_jax.errors import InputError, first_few
from ifr_jax.methods.registry import kind_of

_COPY_SHARE, _ROUNDING = 0.1, 1e-6  # A copy lies within this share of the distance to the next image.
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # As Python writes one that fits in 64 bits.
_REMEDY = "It still predicts. To extend it, fit again to the old and the new images together."

_log = logging.getLogger(__name__)


def check_extensible(model: Model, has_pool: bool) -> None:
    """Refuses a model that has not kept all that one fit to everything would read."""
    needs = model.method.needs
    if needs.representation == IMAGES or needs.num_views:
        raise InputError(
            f"Method {kind_of(model.method)} needs the old images themselves, which are not kept. {_REMEDY}"
        )
    if model.support is None and len(model.gallery.labels):
        raise InputError(f"This classifier is from a release that did not keep its images' features. {_REMEDY}")
    if model.num_unlabelled and not has_pool:
        raise InputError("This classifier learned from unlabelled images too, which are not kept; give them again.")


def all_labels(model: Model, added: Sequence[Any], are_from_files: bool) -> list[Any]:
    """Returns the label of each earlier image and each added one.

    An added label is one of the model's if it equals it, or if it is what a folder or a CSV file would call it. Files
    hold only text, so if the model's labels are integers, a new one that spells an integer is taken for that.
    """
    known = model.labels
    if are_from_files and all(type(label) is int for label in known):
        added = [int(label) if _INTEGER.fullmatch(label) else label for label in added]
    spellings = dict(zip(folder_names(known), known, strict=True))
    spellings |= {str(label): label for label in known} | {label: label for label in known}
    labels = [spellings.get(label, spellings.get(str(label), label)) for label in added]
    if new := dict.fromkeys(label for label in labels if label not in spellings):
        _log.info("New classes: %s.", first_few(new))
    labels = [known[number] for number in model.gallery.labels] + labels
    if lacking := set(known) - set(labels):
        raise InputError(f"Once one class has an image, every class needs one; add some of {first_few(lacking)}.")
    return labels


def all_paths(earlier: Model | None, added: Sequence[str]) -> tuple[str, ...]:
    """Returns a name for each earlier image and each added one."""
    if earlier is None:
        return tuple(added)
    unnamed = (f"earlier image {number}" for number in range(len(earlier.gallery.labels)))
    return (*(earlier.paths or unnamed), *added)


def all_copies(earlier: Model | None, gallery: Gallery) -> np.ndarray:
    """Returns each image's first copy. A private model has no thumbnails, so its images' features must tell."""
    thumbnails, vectors, labels = gallery
    assert thumbnails is not None
    if earlier is None or not earlier.is_private:
        return first_copies(thumbnails, labels)
    start = len(earlier.gallery.labels)
    copies = np.concatenate([earlier.first_copies(), start + first_copies(thumbnails, labels[start:])])
    old = unit_rows(vectors[:start])
    for first, direction in zip(copies[start:].copy(), unit_rows(vectors[start:]), strict=True):
        nearest = np.argmax(old @ direction)
        (apart,) = held_out_distances(old, copies[:start], np.array([nearest]))
        if 1 - old[nearest] @ direction <= _COPY_SHARE * apart + _ROUNDING:
            copies[copies == first] = copies[nearest]
    return copies
