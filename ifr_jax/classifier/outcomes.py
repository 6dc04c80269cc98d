"""How a classifier did on labelled images that it was not fitted to."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

SUSPECT_PROBABILITY = 0.8

_DEVIATIONS = statistics.NormalDist().inv_cdf(0.975)


class Outcomes(NamedTuple):
    """One row for each image.

    Attributes:
        labels: The classifier's K labels, and then any that only these images have.
        images: Their paths, or other names.
        given: Each image's place in `labels`.
        probabilities: [N, K].
        familiarity: From 0 to 1; `--reject SHARE` refuses an image below SHARE. None if the classifier has none.
    """

    labels: Sequence[Any]
    images: Sequence[str]
    given: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray | None

    @property
    def predicted(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1)

    @property
    def sureness(self) -> np.ndarray:
        """The probability of each predicted label."""
        return self.probabilities.max(axis=1)

    @property
    def is_right(self) -> np.ndarray:
        return self.predicted == self.given

    @property
    def mistakes(self) -> np.ndarray:
        """The rows that got another label than the given one, the surest first."""
        wrong = np.flatnonzero(~self.is_right)
        return wrong[np.argsort(-self.sureness[wrong], kind="stable")]

    @property
    def suspects(self) -> np.ndarray:
        """The mistakes that are so sure that the given label may be the wrong one."""
        mistakes = self.mistakes
        could_be_right = self.given[mistakes] < self.probabilities.shape[1]
        return mistakes[could_be_right & (self.sureness[mistakes] >= SUSPECT_PROBABILITY)]

    @property
    def recalls(self) -> dict[Any, float]:
        """For each label that some image has, the share of those that got it."""
        sizes, right = np.bincount(self.given), np.bincount(self.given, self.is_right)
        return {self.labels[place]: float(right[place] / sizes[place]) for place in np.flatnonzero(sizes).tolist()}

    @property
    def never_predicted(self) -> list[Any]:
        """The classifier's labels that some image has, and none got."""
        places = np.setdiff1d(self.given, self.predicted)
        return [self.labels[place] for place in places if place < self.probabilities.shape[1]]


def wilson_interval(share: float, size: int) -> tuple[float, float]:
    """Returns the 95% interval of a share of so many images. SciPy's would add a second to every command."""
    imagined = _DEVIATIONS**2
    centre = (share * size + imagined / 2) / (size + imagined)
    reach = _DEVIATIONS * math.sqrt(size * share * (1 - share) + imagined / 4) / (size + imagined)
    return max(0, centre - reach), min(1, centre + reach)
