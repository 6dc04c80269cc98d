"""A classifier from the classes' names, with no images."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ifr_jax.backbones.contract import Backbone
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.model import Gallery, Model
from ifr_jax.classifier.targets import as_list
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.core.support import Support
from ifr_jax.data.images import PLAIN
from ifr_jax.data.sources.listings import Folder
from ifr_jax.methods import NCC

_COSINE_SCALE = 100.0  # About what CLIP and SigLIP were trained with.


def labels_without_images(images: Any, labels: Any) -> list[Any] | None:
    """Returns the labels that come with an empty list of images, or the names of class folders that are all empty."""
    if labels is not None:
        return as_list(labels) if isinstance(images, list | tuple) and not images else None
    if not (isinstance(images, str | os.PathLike) and (folder := Path(images).expanduser()).is_dir()):
        return None
    classes = Folder(folder).folders
    return [own.name for own in classes] if classes and not any(own.files or own.folders for own in classes) else None


def model_from_names(vectors: np.ndarray, labels: Sequence[Any], backbone: Backbone) -> tuple[Model, Report]:
    """Lets each name's vector stand for its class's mean."""
    method, numbers = NCC(), np.arange(len(labels))
    model = Model(
        backbone=backbone,
        method=method,
        state=method.fit(Support(vectors, numbers, len(labels))),
        names=None,
        scale=_COSINE_SCALE / LOGIT_SCALE,
        gallery=Gallery.empty(vectors.shape[1]),
        support=None,
        held_out=None,
        labels=tuple(labels),
        num_support=len(labels),
        num_unlabelled=0,
        decoding=PLAIN,
    )
    return model, Report(dict.fromkeys(labels, 0))
