"""A model's outcomes on labelled images that it was not fitted to."""

import logging

import numpy as np

from ifr_jax.classifier.familiarity import unit_rows
from ifr_jax.classifier.inputs import Labelled
from ifr_jax.classifier.labelling import label_stream
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.outcomes import Outcomes
from ifr_jax.classifier.targets import UNKNOWN, class_numbers
from ifr_jax.errors import InputError, first_few
from ifr_jax.runtime.blocks import runs_of
from ifr_jax.runtime.progress import progress_bar

_QUIET_SECONDS = 2
_SAME_COSINE = 1 - 1e-9  # Rounding alone parts two such vectors.
_COMPARED_AT_ONCE = 1000

_log = logging.getLogger(__name__)


def score_model(model: Model, labelled: Labelled) -> Outcomes:
    """Labels each image, and stops at one that cannot be read. It warns of those that the model was fitted to."""
    if not labelled.images:
        raise InputError("There are no images to score; give some.")
    given = class_numbers(labelled.labels, model.labels)
    unknown: dict[object, int] = {}
    for image in np.flatnonzero(given == UNKNOWN):
        given[image] = len(model.labels) + unknown.setdefault(labelled.labels[image], len(unknown))

    answers = []
    with progress_bar("labelling", len(given), "image", delay=_QUIET_SECONDS) as bar:
        for _, answer in label_stream(model, labelled.images, pools=True):
            if isinstance(answer, InputError):
                raise answer
            answers.append(answer)
            bar.update()

    paths, pooled = [image.name for image in labelled.images], np.array([answer.pooled for answer in answers])
    if seen := [paths[image] for image in np.flatnonzero(_is_among(pooled, model.gallery.vectors))]:
        message = "The classifier was fitted to %d of these %d images, so its score is too high: %s."
        _log.warning(message, len(seen), len(paths), first_few(seen))
    familiarity = None if model.familiarity is None else model.familiarity_of(pooled)
    probabilities = np.array([answer.probabilities for answer in answers])
    return Outcomes((*model.labels, *unknown), paths, given, probabilities, familiarity)


def _is_among(vectors: np.ndarray, others: np.ndarray) -> np.ndarray:
    directions = unit_rows(others.astype(float))
    runs = runs_of(unit_rows(vectors.astype(float)), _COMPARED_AT_ONCE)
    return np.concatenate([(run @ directions.T > _SAME_COSINE).any(axis=1) for run in runs])
