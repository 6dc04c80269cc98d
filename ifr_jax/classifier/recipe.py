"""How a classifier is made, extended and stored. Commands use this directly, and so never wait for scikit-learn."""

import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.joint_names import PLUS
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.names import SHORT_NAMES, WHOLE_FRAME
from ifr_jax.backbones.text_tower import text_vectors
from ifr_jax.classifier import saving
from ifr_jax.classifier.adding import all_labels, check_extensible
from ifr_jax.classifier.class_names import captions, checked_names
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.fitting import fit_model
from ifr_jax.classifier.gathering import Task
from ifr_jax.classifier.inputs import MAX_UNLABELLED, Labelled, at_most, queries, read_labelled
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.names_only import labels_without_images, model_from_names
from ifr_jax.classifier.targets import encode_labels
from ifr_jax.core.method import Method, can_specialize
from ifr_jax.data.labels import warn_of_alike
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.storage.paths import Location

_NEVER_PATHS = ("accurate", "fast")  # Elsewhere a local path takes precedence over a name.
_MAX_IMAGES = 50_000
_HUB_ID = re.compile(r"\w[\w.-]*/[\w.@-]+")


class Recipe(NamedTuple):
    """The arguments of `Classifier`, which describes them and these functions."""

    method: str | Method = "pyramid"
    backbone: Location | nnx.Module = "accurate"
    image_size: int | None = None
    pooling: str | None = None
    names: bool | Mapping[Any, str] = False
    seed: int = 0

    def fit(self, images: Any, labels: Any, unlabelled: Any) -> tuple[Model, Report]:
        check_integer("seed", self.seed, minimum=0, maximum=2**32 - 1)
        method = _with_any_pool(self._chosen_method(), unlabelled)
        only_names = None if checked_names(self.names) is False else labels_without_images(images, labels)
        if unlabelled is not None and only_names:
            raise InputError("Unlabelled images need some labelled ones; label a few, or leave them out.")
        labelled = Labelled([], only_names) if only_names else read_labelled(images, labels, "train", _MAX_IMAGES)
        model, report = self._learn(labelled, method, unlabelled, None)
        return model, dataclasses.replace(report, layout=labelled.layout)

    def add(self, model: Model, images: Any, labels: Any, unlabelled: Any) -> tuple[Model, Report]:
        check_extensible(model, has_pool=unlabelled is not None)
        # A method's name may have come to mean other settings. But one that specialises must see the whole support.
        chosen = self._chosen_method()
        is_settled = len(model.gallery.labels) > 0 and not can_specialize(chosen)
        method = _with_any_pool(model.method if is_settled else chosen, unlabelled)

        added = read_labelled(images, labels, "train", _MAX_IMAGES)
        if not added.images:
            raise InputError("There are no images to add; give some.")
        are_from_files = added.layout is not None
        together = added._replace(labels=all_labels(model, added.labels, are_from_files))
        if len(together.labels) > _MAX_IMAGES:
            raise InputError(f"That would make more than {_MAX_IMAGES:,} labelled images, which is the limit.")
        if are_from_files:
            warn_of_alike(dict.fromkeys(together.labels), "the old and the new labels")
        return self._learn(together, method, unlabelled, model)

    def save(self, folder: Path, model: Model, report: Report, private: bool) -> None:
        name = os.fspath(self.backbone) if isinstance(self.backbone, str | os.PathLike) else None
        if private or model.is_private:
            model, report = model.made_private(), report.without_paths()
            name = name if name is not None and all(map(_is_public_name, name.split(PLUS))) else None
        size = None if self.image_size is None or name is None else int(self.image_size)
        plain = {"backbone": name, "image_size": size, "names": checked_names(self.names), "seed": int(self.seed)}
        saving.save(folder, model, report, self._asdict() | plain)

    @classmethod
    def load(cls, folder: Path) -> tuple["Recipe", Model, Report]:
        model, report, settings = saving.load(folder)
        return cls(**settings)._replace(backbone=settings["backbone"] or model.backbone), model, report

    def load_backbone(self) -> Backbone:
        if isinstance(self.backbone, str) and self.backbone in _NEVER_PATHS:
            return as_backbone(SHORT_NAMES[self.backbone], self.image_size, WHOLE_FRAME, self.pooling)
        return as_backbone(self.backbone, self.image_size, None, self.pooling)

    def _chosen_method(self) -> Method:
        (method,) = named_methods([self.method] if isinstance(self.method, str) else {"given": self.method}).values()
        return method

    def _learn(
        self, labelled: Labelled, method: Method, unlabelled: Any, earlier: Model | None
    ) -> tuple[Model, Report]:
        """Fits to any earlier model's images and to these. The labels are those of both."""
        classes, numbers = encode_labels(labelled.labels)
        labels, names = classes.tolist(), checked_names(self.names)
        if len(labels) < 2 and not labelled.images:
            raise InputError(f"A classifier needs images, or the names of 2 classes or more; there are {len(labels)}.")
        if labelled.layout is None:  # A dataset's reader has warned already.
            warn_of_alike(labels, "the labels")
        pool = [] if unlabelled is None else at_most(queries(unlabelled), MAX_UNLABELLED, "unlabelled")
        texts = None if names is False else captions(labels, names)

        embedder = Embedder(self.load_backbone()) if earlier is None else earlier.embedder
        if earlier is not None and earlier.names is not None and earlier.labels == tuple(labels):
            name_vectors: np.ndarray | None = np.asarray(earlier.names.vectors)
        elif earlier is not None and texts is not None and isinstance(self.backbone, nnx.Module):
            raise InputError("A private classifier does not record the folder that can read a new name; fit it again.")
        else:
            name_vectors = None if texts is None else text_vectors(texts, self.backbone, embedder.backbone)
        if name_vectors is not None and not labelled.images:
            return model_from_names(name_vectors, labels, embedder.backbone)

        with_support = earlier if earlier is not None and len(earlier.gallery.labels) else None
        task = Task(labelled.images, numbers, labels, pool, name_vectors, with_support)
        return fit_model(task, method.for_backbone(embedder.backbone), embedder, self.seed)


def _is_public_name(name: str) -> bool:
    """Tells a short name or a Hub id from a path."""
    return name in SHORT_NAMES or (bool(_HUB_ID.fullmatch(name)) and not os.path.exists(name))


def _with_any_pool(method: Method, unlabelled: Any) -> Method:
    if unlabelled is not None and not (method := method.with_pool()).needs.unlabelled:
        raise InputError(f"Method {kind_of(method)} reads no unlabelled images; leave them out, or use another.")
    return method
