"""From the classes' labels to the sentences that a text tower reads."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ifr_jax.backbones.text_tower import caption
from ifr_jax.classifier.targets import as_list
from ifr_jax.errors import InputError, first_few


def checked_names(names: Any) -> bool | dict[Any, str]:
    """Returns a classifier's setting in plain types, or refuses it."""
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
