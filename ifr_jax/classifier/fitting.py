"""From labelled images to a model, by the same `fit` and `predict` that the evaluator uses.

What it takes to fit again to a model's stored support, together with more images.

A classifier from the classes' names, with no images.

How a classifier is made, extended and stored. Commands use this directly, and so never wait for scikit-learn.
"""

import dataclasses
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.special
from flax import nnx

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.hub import SHORT_NAMES, WHOLE_FRAME
from ifr_jax.backbones.joint import PLUS
from ifr_jax.backbones.loading import as_backbone
from ifr_jax.backbones.text import text_vectors
from ifr_jax.classifier import saving
from ifr_jax.classifier.calibration import calibrating_scale, folds
from ifr_jax.classifier.examples import (
    MAX_UNLABELLED,
    Embedded,
    Labelled,
    Task,
    at_most,
    choose_decoding,
    gather,
    queries,
    read_labelled,
)
from ifr_jax.classifier.labels import as_list, captions, checked_names, encode_labels, folder_names
from ifr_jax.classifier.predicting import Gallery, Model, keepable, predict_on_host
from ifr_jax.classifier.report import Outcomes, Report
from ifr_jax.classifier.similarity import first_copies, held_out_distances, members_of, unit_rows
from ifr_jax.core.class_names import NameScores
from ifr_jax.core.method import Fitted, Method, can_specialize
from ifr_jax.core.outputs import IMAGES
from ifr_jax.core.prototypes import LOGIT_SCALE
from ifr_jax.core.support import Support
from ifr_jax.data.dataset import warn_of_alike
from ifr_jax.data.levels import FULL_RANGE, Decoding
from ifr_jax.data.sources.folders import Folder
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.embedder import Embedder
from ifr_jax.methods import NCC
from ifr_jax.methods.registry import kind_of, named_methods
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.storage.files import Location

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
        decoding=FULL_RANGE,
        revision=method.revision,
    )
    return model, Report(dict.fromkeys(labels, 0))


_QUIET_SECONDS = 3

_fit_names = jax.jit(NameScores.fit)


class Head(NamedTuple):
    """What is learned from a set of images."""

    state: Fitted
    names: NameScores | None


def fit_model(task: Task, method: Method, embedder: Embedder, seed: int) -> tuple[Model, Report]:
    """Fits to all the images, and again without each fold of them to assess and calibrate the result."""
    decoding = _decoding(task, embedder)
    embedded = gather(task, method, embedder, decoding, seed)
    gallery, size = embedded.gallery, len(task.numbers)
    with activity("looking for duplicates"):
        copies = all_copies(task.earlier, gallery)
    if len(task.labels) == 1 and not copies.any():
        raise InputError("One class needs 2 images or more that differ, to learn how alike they are; add some.")
    fold = folds(task.numbers, copies, gallery.vectors, seed) if len(task.labels) > 1 else np.full(size, -1)
    (state, names), held_out = _cross_validate(embedded, task.name_vectors, fold, seed)
    if names is not None and not names.weight:
        _log.warning("These images do not bear out the classes' names, so the names are given no weight.")

    is_held, reads_images = fold >= 0, embedded.method.needs.representation == IMAGES
    is_private = task.earlier is not None and task.earlier.is_private
    model = Model(
        backbone=embedder.backbone,
        method=embedded.method,
        state=state,
        names=names,
        scale=calibrating_scale(held_out[is_held], task.numbers[is_held]) if is_held.any() else 1.0,
        gallery=gallery._replace(thumbnails=None) if is_private else gallery,
        support=None if reads_images else keepable(jax.tree.map(lambda x: x[:size], embedded.support.features)),
        held_out=held_out.astype(np.float32),
        labels=tuple(task.labels),
        num_unlabelled=0 if embedded.pool is None else len(embedded.pool.mask),
        num_support=len(embedded.support.mask),
        decoding=decoding,
        revision=embedded.method.revision,
        copies=copies,
        paths=all_paths(task.earlier, [image.name for image in task.images]),
    )
    return model, _report(model)


def held_out_outcomes(model: Model, with_familiarity: bool = False) -> tuple[np.ndarray, Outcomes]:
    """Returns the support images that a model just fitted has held out, and how each then fared."""
    assert model.held_out is not None and model.paths is not None
    held = np.flatnonzero(~np.isnan(model.held_out[:, 0]))
    probabilities = scipy.special.softmax(model.scale * model.held_out[held].astype(float), axis=1)
    familiarity = None
    if with_familiarity and len(held) and model.familiarity is not None:
        distances = held_out_distances(unit_rows(model.gallery.vectors), model.first_copies(), held)
        familiarity = np.asarray(model.familiarity.at(distances))
    paths = [model.paths[image] for image in held]
    return held, Outcomes(model.labels, paths, model.gallery.labels[held], probabilities, familiarity)


def _report(model: Model) -> Report:
    assert model.paths is not None
    sizes = dict(zip(model.labels, np.bincount(model.gallery.labels).tolist(), strict=True))
    groups = (group for group in members_of(model.first_copies()) if len(group) > 1)
    duplicates = [[model.paths[image] for image in group] for group in groups]
    report = Report(sizes, duplicates=duplicates, levels=tuple(map(tuple, model.decoding.levels)))
    held, outcomes = held_out_outcomes(model)
    return report.with_outcomes(outcomes) if len(held) else report


def _decoding(task: Task, embedder: Embedder) -> Decoding:
    """An earlier model's images cannot be read again, so only levels of a kind that it lacks are new."""
    own = choose_decoding(task.images, embedder.preprocessing)
    if task.earlier is None:
        return own
    earlier = task.earlier.decoding
    by_kind = {levels.kind: levels for levels in (*own.levels, *earlier.levels)}
    return earlier._replace(levels=tuple(sorted(by_kind.values())))


def _cross_validate(
    embedded: Embedded, name_vectors: np.ndarray | None, fold: np.ndarray, seed: int
) -> tuple[Head, np.ndarray]:
    """Returns the fit to all the images, and each image's logits from the fit without its fold."""
    method, support, pool, gallery = embedded
    rng, num_folds = np.random.default_rng(seed), fold.max() + 1

    def predict(state: Fitted, images: np.ndarray) -> np.ndarray:
        logits = predict_on_host(method, state, jax.tree.map(lambda x: x[images], support.features))
        if not np.isfinite(logits).all():
            raise InputError(f"{type(method).__name__} diverged on these images; lower its learning rate.")
        return logits

    def fit_and_predict(is_used: np.ndarray, queries: np.ndarray) -> tuple[Head, np.ndarray]:
        """A mask, unlike a smaller support, lets all the fits share one compiled program."""
        mask = support.mask & np.resize(is_used, len(support.mask))
        with full_precision():
            state = method.fit(support.replace(mask=mask), jax.random.key(seed), unlabelled=pool)
        logits, names = predict(state, queries), None
        if name_vectors is not None:
            embeddings = Support(gallery.vectors, gallery.labels, support.num_classes, mask=is_used)
            names = _fit_names(name_vectors, embeddings, predict(state, np.arange(len(fold))))
            logits += np.asarray(names(gallery.vectors))[queries]
        bar.update()
        return Head(state, names), logits

    held_out = np.full((len(fold), support.num_classes), np.nan)
    with progress_bar("fitting", 1 + num_folds, "fit", delay=_QUIET_SECONDS) as bar:
        head, _ = fit_and_predict(np.ones(len(fold), bool), np.arange(1))
        for number in range(num_folds):
            queries = rng.permutation(np.flatnonzero(fold == number))  # So that their order hides their labels.
            _, held_out[queries] = fit_and_predict(fold != number, queries)
    return head, held_out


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
