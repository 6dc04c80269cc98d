"""How a classifier did on labelled images that it was not fitted to: held out by `fit`, or given to `score`."""

import collections
import dataclasses
import math
import operator
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ifr_jax.classifier.examples import Example, copies_among, identified
from ifr_jax.classifier.inputs import Labelled
from ifr_jax.classifier.inspection import fit_findings
from ifr_jax.classifier.labels import UNKNOWN, class_numbers, find_classes
from ifr_jax.classifier.predicting import Answer, Model, answers_by_cache, softmax
from ifr_jax.classifier.sorting import unchecked_guesses
from ifr_jax.data.dataset import alike_labels
from ifr_jax.data.levels import Levels
from ifr_jax.errors import InputError
from ifr_jax.text import spelled_out

SUSPECT_PROBABILITY = 0.8

_DEVIATIONS = statistics.NormalDist().inv_cdf(0.975)
_LUCK = statistics.NormalDist().inv_cdf(0.95)  # Guessing seldom beats chance by more standard errors.
_MOST_LOST, _USUALLY_LOST = 0.8, 0.2  # Of the accuracy above chance, after one sitting a class, in another.
_LEARNING_POWER = 0.7  # The odds of that accuracy grow as this power of the number of images, on the tuning domains.
_BLUR, _TINY = 1.3, 1e-30  # The first is in deviations of the margins, over the fifth root of their number.
_TELLING_EXPOSURE = 0.3
_STRANGE, _MANY_STRANGE = 0.05, 0.12  # A familiarity, and a share of images below it that known images seldom reach.
_ANOTHER_SITTING = "other examples of each class, on another day, in other light or against another background"
_MAX_LINES, _MAX_CLASSES = 10, 50
_RECALL = "Recall by class"

Mistake = tuple[str, Any, Any, float]


class Recall(NamedTuple):
    """A label's place in `Outcomes.labels`, how many of its images got it, and how many there are."""

    place: int
    right: int
    size: int


class Outcomes(NamedTuple):
    """What a classifier made of N labelled images. The text report and the page are both made from this.

    Attributes:
        labels: The classifier's K labels, and then any that only these images have.
        images: Their paths, or other names.
        given: Each image's place in `labels`.
        probabilities: [N, K].
        familiarity: From 0 to 1; `--reject SHARE` refuses an image below SHARE. None if the classifier has none.
        answers: The whole answer for each, if they were scored and not held out.
    """

    labels: Sequence[Any]
    images: Sequence[str]
    given: np.ndarray
    probabilities: np.ndarray
    familiarity: np.ndarray | None
    answers: Sequence[Answer] = ()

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
    def smoothed_accuracy(self) -> float:
        """The accuracy once each image's margin over its best rival is blurred, which depends less on near ties."""
        logs, is_given = np.log(self.probabilities + _TINY), np.arange(len(self.labels)) == self.given[:, None]
        margins = logs[is_given] - logs.max(axis=1, where=~is_given, initial=-np.inf)
        blur = min(_BLUR * len(margins) ** -0.2, 1)
        narrowed = margins.mean() + math.sqrt(1 - blur**2) * (margins - margins.mean())  # So their spread is kept.
        return statistics.fmean(map(statistics.NormalDist(0, blur * margins.std() + _TINY).cdf, narrowed))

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
    def recalls(self) -> list[Recall]:
        """One for each label that some image has."""
        sizes, right = np.bincount(self.given), np.bincount(self.given, self.is_right)
        return [Recall(place, int(right[place]), int(sizes[place])) for place in np.flatnonzero(sizes).tolist()]

    @property
    def confusions(self) -> list[tuple[int, int, int]]:
        """(given place, predicted place, count) for each kind of mistake, the commonest first."""
        wrong = ~self.is_right
        pairs = collections.Counter(zip(self.given[wrong].tolist(), self.predicted[wrong].tolist(), strict=True))
        return [(given, predicted, count) for (given, predicted), count in pairs.most_common()]

    @property
    def never_predicted(self) -> list[int]:
        """The places of the classifier's labels that some image has, and none got."""
        places = np.setdiff1d(self.given, self.predicted)
        return places[places < self.probabilities.shape[1]].tolist()


def wilson_interval(share: float, size: int) -> tuple[float, float]:
    """Returns the 95% interval of a share of so many images. SciPy's would add a second to every command."""
    imagined = _DEVIATIONS**2
    centre = (share * size + imagined / 2) / (size + imagined)
    reach = _DEVIATIONS * math.sqrt(size * share * (1 - share) + imagined / 4) / (size + imagined)
    return max(0, centre - reach), min(1, centre + reach)


class Estimate(NamedTuple):
    """The accuracy to expect on later images, and its 95% interval, which allows for a new sitting. All are 0 to 1."""

    accuracy: float
    low: float
    high: float


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What `fit` found. It prints as `ifr fit` does.

    Attributes:
        accuracy: The share of held-out images that were labelled as given. It is None if there is only one class, or
            if no class has two distinct images.
        smoothed_accuracy: A steadier measure of that share, from which `estimate` starts.
        confusions: (given label, predicted label, count), the commonest first.
        suspects: (image, given label, predicted label, its probability) where that is 0.8 or more, the surest first.
        duplicates: Groups of images that look the same. Those with the very same pixels count as one.
        layout: How a folder or CSV was read.
        levels: (kind of number, black, white) for the images of more than 8 bits, if there are any.
        recalls: For each class that was tested, the share of its images that were labelled as given.
        mistakes: Every image that was not, in the form of `suspects`.
        never_predicted: The tested classes that no image was given.
        num_guesses: How many images were not tested, since their labels are a classifier's unchecked guesses.
        num_sittings, num_folds: How many clusters of similar images the tested ones are in, and how many folds.
        exposure: From 0 to 1, how far the tested images were like the classmates that were fitted.
        is_one_sitting: Whether they were so like them that they say nothing of later images.
        defects: Sentences on how it finds them: the threshold, the AUROC, and misses against false alarms.
    """

    class_sizes: dict[Any, int]
    num_held_out: int = 0
    accuracy: float | None = None
    confusions: list[tuple[Any, Any, int]] = dataclasses.field(default_factory=list)
    suspects: list[Mistake] = dataclasses.field(default_factory=list)
    duplicates: list[list[str]] = dataclasses.field(default_factory=list)
    layout: str | None = None
    levels: Sequence[tuple[Any, ...]] = ()
    recalls: dict[Any, float] | None = None
    mistakes: Sequence[Mistake] = ()
    never_predicted: Sequence[Any] = ()
    num_guesses: int = 0
    num_sittings: int = 0
    num_folds: int = 0
    exposure: float = 0.0
    is_one_sitting: bool = False
    defects: Sequence[str] = ()
    smoothed_accuracy: float | None = None

    @property
    def estimate(self) -> Estimate | None:
        """What to expect on later images, or None if these images cannot tell.

        The classifier has learned from more images than any fold's, which raises the accuracy. Exposure lowers it.
        """
        if self.accuracy is None or self.is_one_sitting:
            return None
        chance, size = self._chance, self.num_sittings or self.num_held_out

        def with_all_images(accuracy: float) -> float:
            if self.num_folds < 2 or accuracy <= chance:
                return accuracy
            right = (accuracy - chance) * (self.num_folds / (self.num_folds - 1)) ** _LEARNING_POWER
            return chance + (1 - chance) * right / (right + 1 - accuracy)

        low, high = wilson_interval(self.accuracy, size)[0], wilson_interval(with_all_images(self.accuracy), size)[1]
        centre = min(max(with_all_images(self.smoothed_accuracy or self.accuracy), low), high)
        return Estimate(
            centre - _USUALLY_LOST * self.exposure**2 * max(centre - chance, 0),
            low - _MOST_LOST * self.exposure * max(low - chance, 0),
            high,
        )

    @property
    def verdict(self) -> str | None:
        """Says so, with what to try, if the held-out images were labelled no better than guessing might have."""
        if not self.recalls or self.balanced_accuracy is None:
            return None
        chance, sizes = self._chance, [self.class_sizes[label] for label in self.recalls]
        error = math.sqrt(chance * (1 - chance) * sum(1 / size for size in sizes)) / len(sizes)
        if self.balanced_accuracy >= min(1, chance + _LUCK * error):
            return None
        return (
            f"This classifier looks useless: it did no better than guessing might ({self.balanced_accuracy:.0%}, where "
            f"chance is {chance:.0%}). Check the labels, add images, crop them to what matters, or try "
            "`--backbone best`."
        )

    @property
    def advice(self) -> str | None:
        """Says why the estimate is missing or wide, and what to photograph next."""
        if self.accuracy is None:
            return self._why_untested()
        if self.is_one_sitting:
            return (
                "Accuracy on later images cannot be estimated, since each class seems to be from one sitting. "
                f"Photograph {_ANOTHER_SITTING}."
            )
        if self.exposure >= _TELLING_EXPOSURE:
            return (
                "Many images are very like a classmate, as in one sitting, so the interval allows for a fall on later "
                f"ones. To narrow it, photograph {_ANOTHER_SITTING}, or name the sittings with `ifr fit --group-by`."
            )
        return None

    @property
    def _chance(self) -> float:
        return 1 / sum(size > 0 for size in self.class_sizes.values())

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean of the recalls, which a large class cannot sway."""
        return statistics.fmean(self.recalls.values()) if self.recalls else None

    def with_outcomes(self, outcomes: Outcomes) -> Self:
        """Returns the report with what these images show."""
        labels = outcomes.labels
        given, predicted = ([labels[place] for place in places] for places in (outcomes.given, outcomes.predicted))
        rows = list(zip(outcomes.images, given, predicted, outcomes.sureness.tolist(), strict=True))
        return dataclasses.replace(
            self,
            num_held_out=len(rows),
            accuracy=float(outcomes.is_right.mean()),
            confusions=[(labels[one], labels[other], count) for one, other, count in outcomes.confusions],
            suspects=[rows[row] for row in outcomes.suspects],
            recalls={labels[place]: right / size for place, right, size in outcomes.recalls},
            mistakes=[rows[row] for row in outcomes.mistakes],
            never_predicted=[labels[place] for place in outcomes.never_predicted],
        )

    def without_paths(self) -> Self:
        """Returns the report with nothing that names a file."""
        return dataclasses.replace(self, suspects=[], duplicates=[], layout=None, mistakes=())

    def renamed(self, new: Mapping[Any, Any]) -> Self:
        """Returns the report with a new label for each class."""

        def relabel(mistakes: Sequence[Mistake]) -> list[Mistake]:
            return [(image, new[given], new[other], probability) for image, given, other, probability in mistakes]

        return dataclasses.replace(
            self,
            class_sizes={new[label]: size for label, size in self.class_sizes.items()},
            confusions=[(new[given], new[other], count) for given, other, count in self.confusions],
            suspects=relabel(self.suspects),
            recalls=self.recalls and {new[label]: recall for label, recall in self.recalls.items()},
            mistakes=relabel(self.mistakes),
            never_predicted=[new[label] for label in self.never_predicted],
        )

    def __repr__(self) -> str:
        lines = [self._classes(), *(f"It reads {Levels(*levels)}." for levels in self.levels)]
        lines += left_out_notes(self.num_guesses)
        lines += [] if self.accuracy is None else self._accuracy("Cross-validated accuracy")
        lines = list(filter(None, [self.verdict, *lines, self.advice]))
        alone = [str(label) for label, size in self.class_sizes.items() if size == 1]
        unseen = [str(label) for label, size in self.class_sizes.items() if not size]
        sections = {
            "Defects": list(self.defects),
            "Not tested, with only one image": alone if self.num_held_out else [],
            "Not tested, and known by name alone": unseen if len(unseen) < len(self.class_sizes) else [],
            "Separate classes, though spelled alike": alike_labels(self.class_sizes),
            **self._findings(),
            "Duplicates": [_copies_line(group) for group in self.duplicates],
        }
        shortened = {
            title: _first(items, _MAX_CLASSES if title == _RECALL else _MAX_LINES) for title, items in sections.items()
        }
        return _text(lines, shortened)

    def as_score(self, notes: list[str]) -> str:
        """Returns the text for images that were not fitted to, with every mistake, below the notes on any others."""
        if self.defects and self.accuracy is None:
            return _text([self._classes(), *notes, *self.defects], {})
        if self.accuracy is None:
            return _text([*notes, "No image is left to test, so the accuracy is unknown."], {})
        findings = {"Defects": list(self.defects)} | self._findings()
        findings["Most often confused"] = _first(findings["Most often confused"], _MAX_LINES)
        return _text([self._classes(), *notes, *self._accuracy("Accuracy")], findings)

    def _classes(self) -> str:
        sizes = self.class_sizes
        listed = [f"{label} ({size:,})" for label, size in sizes.items()]
        if len(listed) > _MAX_CLASSES:
            listed[_MAX_CLASSES:] = ["..."]
        read = f", read as {self.layout}" if self.layout else ""
        classes = "1 class" if len(sizes) == 1 else f"{len(sizes)} classes"
        return f"{sum(sizes.values()):,} images of {classes}{read}: {', '.join(listed)}"

    def _why_untested(self) -> str:
        if not any(self.class_sizes.values()):
            return "Only the classes' names are used: accuracy is unknown, and probabilities are not calibrated."
        if len(self.class_sizes) == 1:
            return "With one class, every image gets its label. `ifr predict --reject` finds those that are unlike it."
        reason = "Too few labels are a person's" if self.num_guesses else "No class has two distinct images"
        return f"{reason}: accuracy is unknown. To learn it, label {_ANOTHER_SITTING}."

    def _accuracy(self, name: str) -> list[str]:
        estimate = self.estimate
        interval = f"95% interval {estimate.low:.0%} to {estimate.high:.0%}" if estimate else "within one sitting"
        lines = [f"{name}: {self.accuracy:.1%} of {self.num_held_out:,} images ({interval})."]
        if self.recalls:
            lines.append(f"Balanced accuracy, in which every class counts alike: {self.balanced_accuracy:.1%}.")
        if estimate and self.num_folds:
            lines.append(f"On later images, expect about {estimate.accuracy:.0%}.")
        return lines

    def _findings(self) -> dict[str, list[str]]:
        recalls, suspects = sorted((self.recalls or {}).items(), key=lambda pair: pair[1]), set(self.suspects)
        return {
            "Warning: these classes were never predicted": list(map(str, self.never_predicted)),
            _RECALL: [f"{label}: {recall:.0%} of {self.class_sizes[label]:,}" for label, recall in recalls],
            "Most often confused": [f"{given} taken for {other}: {count}" for given, other, count in self.confusions],
            "May be mislabelled": list(map(_mistake_line, self.suspects)),
            "Other mistakes" if suspects else "Mistakes": [
                _mistake_line(mistake) for mistake in self.mistakes if mistake not in suspects
            ],
        }


class Outlook(NamedTuple):
    """What a classifier's own answers say of how it is faring on images that have no labels."""

    num_images: int = 0
    expected_right: float = 0.0
    num_strange: int = 0
    num_flagged: int = 0

    def after(self, answer: Answer) -> "Outlook":
        is_strange = answer.familiarity is not None and answer.familiarity < _STRANGE
        sureness = softmax(answer.logits).max()
        return Outlook(*map(operator.add, self, (1, sureness, is_strange, (answer.anomaly or 0) > 1)))

    def sentences(self, model: Model) -> Iterator[str]:
        count = self.num_images
        if count and model.defects is not None:
            yield f"{self.num_flagged:,} of {count:,} images are flagged as defective, by an anomaly above 1."
        if count and len(model.labels) > 1:
            yield f"its confidences imply an accuracy of about {self.expected_right / count:.0%} on these images."
        if count and wilson_interval(self.num_strange / count, count)[0] > _MANY_STRANGE:
            yield (
                f"{self.num_strange:,} of {count:,} images are unlike the labelled ones, so that its answers may be "
                "worse than they seem; label some of them, and give those to `ifr add`."
            )


def left_out_notes(num_guesses: int, num_fitted: int = 0) -> list[str]:
    """Returns a sentence on each kind of image that cannot test a classifier, if there are any."""
    notes = {
        f"{num_fitted:,} of the images do not count, since the classifier was fitted to them or to copies.": num_fitted,
        f"{num_guesses:,} of the images do not count in the accuracy, since a classifier sorted them and nobody has "
        "corrected any.": num_guesses,
    }
    return [note for note, count in notes.items() if count]


def _text(lines: list[str], sections: dict[str, list[str]]) -> str:
    for title, items in sections.items():
        if items:
            lines = [*lines, "", f"{title}:", *(f"  {item}" for item in items)]
    return "\n".join(map(spelled_out, lines))


def _first(items: list[str], count: int) -> list[str]:
    return items if len(items) <= count else [*items[:count], f"and {len(items) - count:,} more"]


def _mistake_line(mistake: Mistake) -> str:
    image, given, predicted, probability = mistake
    return f"{image}: {given}, but {probability:.0%} {predicted}"


def _copies_line(group: list[str]) -> str:
    more = [f"{len(group) - _MAX_LINES:,} more"] if len(group) > _MAX_LINES else []
    return " = ".join([*group[:_MAX_LINES], *more])


def report_fit(model: Model, repeats: Sequence[Example], layout: str | None) -> Report:
    """Returns the report on a model that has just been fitted. `repeats` were given too, and are among its examples."""
    groups = collections.defaultdict(list)
    for example, first in zip(model.examples, model.copies.tolist(), strict=True):
        groups[first].append(example.name)
    firsts = dict(zip((example.digest for example in model.examples), model.copies.tolist(), strict=True))
    for repeat in repeats:
        groups[firsts[repeat.digest]].append(repeat.name)
    report = Report(
        class_sizes=dict(
            zip(model.labels, np.bincount(model.numbers, minlength=len(model.labels)).tolist(), strict=True)
        ),
        duplicates=sorted(sorted(group) for group in groups.values() if len(group) > 1),
        layout=layout,
        defects=fit_findings(model),
        levels=tuple(map(tuple, model.decoding.levels)),
        num_guesses=sum(example.is_guess for example in model.examples),
    )
    held, outcomes = held_out_outcomes(model)
    sittings = set(zip(outcomes.given.tolist(), model.held_together[held].tolist(), strict=True))
    if not len(held):
        return report
    report = dataclasses.replace(report, num_sittings=len(sittings), smoothed_accuracy=outcomes.smoothed_accuracy)
    return report.with_outcomes(outcomes)


def held_out_outcomes(model: Model, with_familiarity: bool = False) -> tuple[np.ndarray, Outcomes]:
    """Returns the numbers of the images that a fit has just held out, and how each fared without its fold."""
    assert model.held_out is not None
    held = np.flatnonzero(~np.isnan(model.held_out[:, 0]))
    logits, familiarity = model.held_out_logits[held], None
    if with_familiarity and len(held) and model.familiarity is not None:
        familiarity = model.familiarity.of_labelled(held, model.held_together, logits)
    if model.defects is not None:
        anomalies = model.defects.held_out(model.held_out_logits)[held]
        logits = np.where(np.isnan(anomalies)[:, None], logits, model.defects.decided(logits, anomalies))
    paths = [model.examples[image].name for image in held]
    return held, Outcomes(model.labels, paths, model.numbers[held], softmax(logits), familiarity)


def score_model(model: Model, labelled: Labelled) -> tuple[np.ndarray, Outcomes, list[str]]:
    """Labels each image, and stops at one that cannot be read.

    Returns:
        The numbers of the images that count; how they fared; and the notes on the others.
    """
    if not labelled.images:
        raise InputError("There are no images to score; give some.")
    has_only_good = model.defects is not None and len(model.labels) == 1  # Any other label is then a kind of defect.
    given = (find_classes if has_only_good else class_numbers)(labelled.labels, model.labels)
    unknown: dict[object, int] = {}
    for image in np.flatnonzero(given == UNKNOWN):
        given[image] = len(model.labels) + unknown.setdefault(labelled.labels[image], len(unknown))

    answers = answers_by_cache(model, labelled.images)
    is_fitted = _were_fitted(model, answers, labelled.labels)
    is_guess = np.array(unchecked_guesses(labelled)) & ~is_fitted
    counted = np.flatnonzero(~(is_fitted | is_guess))

    paths = [labelled.images[image].name for image in counted]
    familiarity = None if model.familiarity is None else np.array([answers[image].familiarity for image in counted])
    probabilities = softmax(np.array([answer.logits for answer in answers]))[counted]
    outcomes = Outcomes((*model.labels, *unknown), paths, given[counted], probabilities, familiarity)
    outcomes = outcomes._replace(answers=[answers[image] for image in counted])
    return counted, outcomes, left_out_notes(int(is_guess.sum()), int(is_fitted.sum()))


def _were_fitted(model: Model, answers: Sequence[Answer], labels: Sequence[Any]) -> np.ndarray:
    """Tells for each image whether it is one of the model's examples, or a resized or compressed copy of one."""
    new = [Example(label, *answer.signature) for label, answer in zip(labels, answers, strict=True) if answer.signature]
    digests, pooled = [example.digest for example in new], np.array([answer.pooled for answer in answers])
    known = {own.digest for own in identified(dict(enumerate(model.examples)), model.vectors, digests, pooled).values()}
    is_copy = copies_among([*model.examples, *new])[model.num_images :] < model.num_images
    is_copy &= model.defects is None  # Under a fixed camera, another part or a small defect may look like a copy.
    return is_copy | np.array([digest in known for digest in digests])
