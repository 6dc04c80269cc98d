"""Says what a classifier holds, and corrects it without its images: renames, merges and removes."""

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from ifr_jax.classifier import Settings, places
from ifr_jax.classifier.defects import check_normal
from ifr_jax.classifier.examples import Rows, identified
from ifr_jax.classifier.fitting import fit_again, fit_classifier, why_not_fitted_again
from ifr_jax.classifier.inputs import sources
from ifr_jax.classifier.labels import as_integers_among, as_list, match_added_labels, refuse_alike
from ifr_jax.classifier.predicting import Model, answers_by_cache
from ifr_jax.classifier.saving import Saved
from ifr_jax.data.sources.listing import Folder
from ifr_jax.errors import InputError, first_few
from ifr_jax.methods.registry import kind_of
from ifr_jax.storage.files import scheme_of

_log = logging.getLogger(__name__)


def describe(saved: Saved) -> dict[str, Any]:
    """Returns what `Classifier.info` does."""
    model, report, settings = saved
    estimate = report.estimate and report.estimate._asdict() | {"images": report.num_held_out}
    is_named = isinstance(settings.backbone, str | os.PathLike)
    return {
        "classes": {label: report.class_sizes[label] for label in model.labels},
        "images": model.num_images,
        "backbone": str(settings.backbone if is_named else model.backbone.architecture),
        "method": kind_of(model.method),
        "estimate": estimate,
        "holds": {
            "features": model.num_images,
            "thumbnails": sum(example.thumbnail is not None for example in model.examples),
            "names": sum(example.path is not None for example in model.examples),
        },
    } | ({} if model.defects is None else {"normal": model.labels[model.defects.normal]})


def edit(
    saved: Saved,
    renames: Iterable[tuple[Any, Any]],
    classes_to_remove: Iterable[Any],
    images_to_remove: Any,
    unlabelled: Any,
    is_text: bool = False,
) -> Saved:
    """Returns the classifier that one fit to the edited examples gives. Every class is named as it was before the edit.

    `is_text` says that the labels were typed, so that "7" stands for 7 among integers.
    """
    model, _, settings = saved
    new_labels = _new_labels(model.labels, list(renames), list(classes_to_remove), is_text)
    examples = dict(enumerate(places.located(model)))
    removed = set() if images_to_remove is None else _rows_of(model, examples, images_to_remove)
    is_only_renamed = not removed and len(set(new_labels.values())) == len(model.labels)
    if is_only_renamed and unlabelled is None and (why_not_fitted_again(model, False) or model.is_outdated):
        return renamed(saved, [new_labels[label] for label in model.labels])

    if isinstance(settings.names, Mapping) and any(old != new for old, new in new_labels.items()):
        model = model.replace(names=None)  # The words follow their class, so a label's vector must be made again.
    settings = _renamed_settings(settings, model, new_labels)
    kept = {
        row: example._replace(label=new_labels[example.label])
        for row, example in examples.items()
        if example.label in new_labels and row not in removed
    }
    if model.num_images:
        unseen = [new_labels[label] for label in model.unseen if label in new_labels]
        edited, report = fit_again(settings, model, kept, unseen, unlabelled)
        if len(kept) < model.num_images:
            _log.info("Removed %d of %d images.", model.num_images - len(kept), model.num_images)
    else:
        edited, report = fit_classifier(settings, [], list(new_labels.values()), unlabelled)
    return Saved(edited.following(model), report, settings)


def renamed(saved: Saved, labels: list[Any]) -> Saved:
    """Returns the classifier with the same answers, under these labels in place of its own."""
    model, report, settings = saved
    if not len(labels) == len(set(labels)) == len(model.labels):
        raise InputError(f"Give {len(model.labels)} different labels; to merge or remove classes, use `edit`.")
    refuse_alike(label for label in labels if label not in model.labels)
    new_labels = dict(zip(model.labels, labels, strict=True))
    examples = tuple(example._replace(label=new_labels[example.label]) for example in model.examples)
    return Saved(
        model.replace(labels=tuple(labels), examples=examples).following(model),
        report.renamed(new_labels),
        _renamed_settings(settings, model, new_labels),
    )


def _new_labels(
    classes: tuple[Any, ...], renames: list[tuple[Any, Any]], removed: list[Any], is_text: bool
) -> dict[Any, Any]:
    """Returns the new label of each class that is not removed."""
    named = match_added_labels(as_list([*(old for old, _ in renames), *removed]), classes, False)
    if unknown := [repr(label) for label in named if label not in classes]:
        raise InputError(
            f"The classifier has no class {first_few(unknown)}; it has {first_few(list(map(repr, classes)))}."
        )
    if twice := {repr(label) for label in named if named.count(label) > 1}:
        raise InputError(f"Class {first_few(twice)} is renamed or removed twice; name it once.")
    new_labels, wanted = {label: label for label in classes if label not in named}, as_list([new for _, new in renames])
    for old, new in zip(named, as_integers_among(wanted, classes) if is_text else wanted, strict=False):
        (new_labels[old],) = match_added_labels([new], list(dict.fromkeys(new_labels.values())), False)
    return new_labels


def _renamed_settings(settings: Settings, model: Model, new_labels: Mapping[Any, Any]) -> Settings:
    """Returns settings in which a normal class stays so under its new label, unless it is removed."""
    place = check_normal(settings, model.labels)
    if place is None and model.defects is not None and len(model.labels) > 1:
        place = model.defects.normal
    normal = None if place is None else new_labels.get(model.labels[place])
    return settings._replace(names=_renamed_names(settings.names, new_labels), normal=normal)


def _renamed_names(names: bool | Mapping[Any, str], new_labels: Mapping[Any, Any]) -> bool | Mapping[Any, str]:
    """Returns a classifier's `names`, in which the words for a class follow it to its new label."""
    if not isinstance(names, Mapping):
        return names
    moved = {new_labels[label]: words for label, words in names.items() if label in new_labels}
    return moved | {label: words for label, words in names.items() if label in moved and new_labels.get(label) == label}


def _rows_of(model: Model, examples: Rows, images: Any) -> set[int]:
    """Returns the rows of these images and folders. A file that has gone or changed is known by the path it had."""
    rows = set()
    is_one = (
        isinstance(images, str | bytes | os.PathLike) or hasattr(images, "read") or not isinstance(images, Iterable)
    )
    for given in [images] if is_one else images:
        found = _rows_at_or_like(model, examples, given) if _is_local(given) else _rows_like(model, examples, given)
        if not found:
            name = given if isinstance(given, str | os.PathLike) else "one of those given"
            raise InputError(f"The classifier has no image like {name}; give an image that it was fitted to.")
        rows |= found
    return rows


def _is_local(image: Any) -> bool:
    return isinstance(image, str | os.PathLike) and scheme_of(image) is None


def _rows_at_or_like(model: Model, examples: Rows, path: str) -> set[int]:
    """A file means the image that it is now, or else the one that it was. A folder means all of both kinds."""
    if os.path.isfile(_absolute(path)):
        return _rows_like(model, examples, path) or _rows_at(examples, path)
    has_images = os.path.isdir(_absolute(path)) and Folder(_absolute(path)).has_images
    return _rows_at(examples, path) | (_rows_like(model, examples, path) if has_images else set())


def _rows_at(examples: Rows, path: Any) -> set[int]:
    """Returns the rows whose files were at this path, or in this folder."""
    start = _absolute(path) + os.sep
    return {row for row, own in examples.items() if own.path and (_absolute(own.path) + os.sep).startswith(start)}


def _rows_like(model: Model, examples: Rows, image: Any) -> set[int]:
    answers = answers_by_cache(model.without_defects, list(sources([image])))
    digests = [answer.signature.digest for answer in answers if answer.signature]
    examples = identified(examples, model.vectors, digests, np.array([answer.pooled for answer in answers]))
    wanted = set(digests)
    return {row for row, example in examples.items() if example.digest in wanted}


def _absolute(path: str | os.PathLike[str]) -> str:
    return os.path.abspath(os.path.expanduser(path))
