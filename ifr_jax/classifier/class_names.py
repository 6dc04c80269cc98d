"""From the classes' labels to vectors in the space of a backbone's embeddings."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_names import split_name
from ifr_jax.backbones.models.joint import Joint
from ifr_jax.backbones.text_tower import load_text_tower
from ifr_jax.classifier.targets import as_list
from ifr_jax.errors import InputError, first_few

_CAPTION = "a photo of {}."
_REMEDY = "use the backbone 'best', or leave the names out"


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
    return [_CAPTION.format(given.get(label, str(label).replace("_", " "))) for label in labels]


def text_vectors(texts: Sequence[str], name: Any, backbone: Backbone) -> np.ndarray:
    """Returns unit vectors [K, E] by the text tower of the backbone that was loaded from this name.

    Of a joint backbone, the first member with a tower is used, and the others' channels are zero.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"Class names need a text tower, which a loaded backbone lacks; give its name, or {_REMEDY}.")
    parts = split_name(name)
    members = list(backbone.members) if isinstance(backbone, Joint) and len(parts) > 1 else [backbone]
    if len(members) > len(parts):
        raise InputError(f"Class names cannot be used with {name}, a part of which is itself joint; name each member.")
    widths = [member.pooled_width() for member in members]
    for index, (part, member) in enumerate(zip(parts, members, strict=True)):
        if (tower := load_text_tower(part)) is None:
            continue
        if member.facts.pooling != "embedding":
            raise InputError("Class names are compared with the backbone's own embedding; leave out pooling='mean'.")
        vectors = tower(texts)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.pad(vectors, ((0, 0), (sum(widths[:index]), sum(widths[index + 1 :]))))
    raise InputError(f"Class names need the text tower of a SigLIP or a CLIP, and {name} has none; {_REMEDY}.")
