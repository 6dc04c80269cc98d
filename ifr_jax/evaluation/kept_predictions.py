"""Every query's image, label and prediction."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ifr_jax.evaluation.named_episodes import NamedEpisode
from ifr_jax.evaluation.results import EpisodeResult

_log = logging.getLogger(__name__)


class Prediction(NamedTuple):
    """What one method said of one query. The last two are names of classes."""

    dataset: str
    method: str
    episode: int
    image: str
    label: str
    prediction: str


def list_predictions(
    results: Sequence[EpisodeResult], kept: Mapping[tuple, np.ndarray], episodes: Mapping[str, Sequence[NamedEpisode]]
) -> list[Prediction]:
    """Returns the rows of `predictions.csv`, given the predicted labels by a result's key, and episodes by dataset."""
    if lacking := {result.method for result in results if result.key not in kept}:
        _log.warning(
            "No predictions were kept of %s; to have them, run those with keep_predictions.", ", ".join(sorted(lacking))
        )
    rows = []
    for result in (result for result in results if result.method not in lacking):
        episode, place = episodes[result.dataset][result.episode], (result.dataset, result.method, result.episode)
        for image, label, predicted in zip(episode.query, episode.query_labels, kept[result.key].tolist(), strict=True):
            rows.append(Prediction(*place, image, episode.classes[label], episode.classes[predicted]))
    return rows
