"""The HTML page that `--report` writes, on how a classifier did on labelled images."""

import base64
import collections
import io
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
import numpy as np
from PIL import Image

from ifr_jax.classifier.inspection import Card
from ifr_jax.classifier.report import SUSPECT_PROBABILITY, Outcomes, Report, wilson_interval
from ifr_jax.data.images import in_rgb
from ifr_jax.storage.privacy import shareable_names
from ifr_jax.text import spelled_out

_MAX_RECALLS = 1000
_MAX_MATRIX_CLASSES = 20
_MAX_CONFUSIONS = 5
_MAX_CARDS = 60  # Of the suspects, and again of the other mistakes.
_THUMBNAIL_SIZE = (192, 192)
_MARKED_REJECT = 0.05
_REFUSED_SHARES = np.linspace(0, 0.95, 96)  # The accuracy of the last few images would be noise.
_AXIS_SPANS = (0.05, 0.1, 0.25, 0.5, 1.0)  # Each has five steps of whole percents.
_SMALLEST_SHARE = 0.001

Thumbnail = Callable[[int], Image.Image | None]


class _Matrix(NamedTuple):
    """Counts by given and predicted label. Each is a place in the labels, or None for all that are not shown."""

    rows: list[int | None]
    columns: list[int | None]
    counts: list[list[int]]


class _Point(NamedTuple):
    """The share of images that is refused, and the accuracy on the rest."""

    refused: float
    accuracy: float


def render_page(
    outcomes: Outcomes,
    title: str,
    notes: Sequence[str],
    thumbnail: Thumbnail | None,
    report: Report | None = None,
    defects: Sequence[str] = (),
    cards: Iterable[Card] = (),
) -> str:
    """Returns HTML that has no script and refers to no other file.

    Args:
        outcomes: What to show.
        title: The heading.
        notes: What the figures leave out, and what they cannot know.
        thumbnail: Returns the picture of a row, of any size, or None. It is asked only for the rows that are shown.
            Without it, the page neither shows nor names any image.
        report: That of a fit, whose estimate replaces the interval of independent images.
        defects, cards: What there is to say about defects, and their heat maps.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": _percent, "number": "{:,}".format, "counted": _counted, "text": spelled_out}
    total = len(outcomes.given)
    findings = _summary(outcomes) | _galleries(outcomes, thumbnail) | _refusals(outcomes) if total else {}
    findings = {"suspects": [], "others": []} | findings
    cards = [] if thumbnail is None else list(cards)
    paths = shareable_names([card.path for card in cards])
    shown = [
        (paths[path], str(label), anomaly, own and _data_uri(own, own.size)) for path, label, anomaly, own in cards
    ]
    findings |= {"defects": defects, "heat_maps": shown}
    if report is not None:
        findings["interval"] = report.estimate and report.estimate[1:]
    return environment.get_template("page.html.jinja").render(findings, title=title, notes=notes, total=total)


def _summary(outcomes: Outcomes) -> dict[str, Any]:
    total, num_classes = outcomes.probabilities.shape
    num_right = int(outcomes.is_right.sum())
    recalls = sorted(outcomes.recalls, key=lambda recall: (recall.right / recall.size, -recall.size))
    confusions = outcomes.confusions
    return {
        "names": _label_names(outcomes.labels),
        "num_classes": num_classes,
        "num_right": num_right,
        "interval": wilson_interval(num_right / total, total),
        "num_unknown": int(np.sum(outcomes.given >= num_classes)),
        "num_recalls": len(recalls),
        "recalls": recalls[:_MAX_RECALLS],
        "balanced_accuracy": np.mean([recall.right / recall.size for recall in recalls]),
        "never_predicted": outcomes.never_predicted,
        "unknown": [recall.place for recall in recalls if recall.place >= num_classes],
        "untested": np.setdiff1d(np.arange(num_classes), outcomes.given).tolist(),
        "confusions": confusions[:_MAX_CONFUSIONS],
        "matrix": _matrix(outcomes, confusions),
    }


def _label_names(labels: Sequence[Any]) -> list[str]:
    """Returns the labels as text. A string is quoted if it would look blank, or like another, as "1" beside 1."""
    texts = [str(label) for label in labels]
    uses = collections.Counter(texts)
    names = []
    for label, text in zip(labels, texts, strict=True):
        is_clear = text and text == text.strip(" ") and uses[text] == 1
        names.append(spelled_out(f'"{text}"' if isinstance(label, str) and not is_clear else text))
    return names


def _matrix(outcomes: Outcomes, confusions: list[tuple[int, int, int]]) -> _Matrix:
    """Returns the confusion matrix. Of many labels, it has those of the commonest confusions, and adds up the rest."""
    given_places, num_classes = set(outcomes.given.tolist()), outcomes.probabilities.shape[1]
    confused = [place for given, predicted, _ in confusions for place in (given, predicted)]
    ranked = list(dict.fromkeys([*confused, *sorted(given_places), *range(num_classes)]))
    shown = sorted(ranked[:_MAX_MATRIX_CLASSES])
    pairs = zip(outcomes.given.tolist(), outcomes.predicted.tolist(), strict=True)
    counts = collections.Counter(tuple(place if place in shown else None for place in pair) for pair in pairs)
    others = [None] if len(ranked) > len(shown) else []
    rows = [*(place for place in shown if place in given_places), *others]
    columns = [*(place for place in shown if place < num_classes), *others]
    return _Matrix(rows, columns, [[counts[row, column] for column in columns] for row in rows])


def _galleries(outcomes: Outcomes, thumbnail: Thumbnail | None) -> dict[str, Any]:
    mistakes, suspects = outcomes.mistakes, outcomes.suspects
    others = mistakes[~np.isin(mistakes, suspects)]
    if thumbnail is None:
        return {}
    names = shareable_names(outcomes.images)
    return {
        "suspect_probability": SUSPECT_PROBABILITY,
        "num_suspects": len(suspects),
        "suspects": [_card(outcomes, row, names, thumbnail) for row in suspects[:_MAX_CARDS].tolist()],
        "num_others": len(others),
        "others": [_card(outcomes, row, names, thumbnail) for row in others[:_MAX_CARDS].tolist()],
    }


def _card(outcomes: Outcomes, row: int, names: Mapping[str | None, str], thumbnail: Thumbnail) -> dict[str, Any]:
    picture, probabilities = thumbnail(row), outcomes.probabilities[row]
    return {
        "path": names[outcomes.images[row]],
        "picture": None if picture is None else _data_uri(picture),
        "given": int(outcomes.given[row]),
        "predicted": int(probabilities.argmax()),
        "probability": float(probabilities.max()),
        "familiarity": None if outcomes.familiarity is None else float(outcomes.familiarity[row]),
    }


def _data_uri(picture: Image.Image, size: tuple[int, int] = _THUMBNAIL_SIZE) -> str:
    small, file = in_rgb(picture).copy(), io.BytesIO()
    small.thumbnail(size)
    small.info.clear()  # Pillow would pass on the photograph's comment.
    small.save(file, "JPEG", optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _refusals(outcomes: Outcomes) -> dict[str, Any]:
    curves = {"probability": _curve(outcomes.sureness, outcomes.is_right)}
    rejection = None
    if outcomes.familiarity is not None:
        rejection = _rejection(outcomes, outcomes.familiarity < _MARKED_REJECT)
        marked = [rejection["point"]] if rejection["point"] else []
        curves["familiarity"] = sorted({*_curve(outcomes.familiarity, outcomes.is_right), *marked})
    lowest = min(point.accuracy for curve in curves.values() for point in curve)
    return {"curves": curves, "rejection": rejection, "span": next(s for s in _AXIS_SPANS if lowest >= 1 - s)}


def _curve(scores: np.ndarray, is_right: np.ndarray) -> list[_Point]:
    """Returns the points of refusing ever more of the lowest scores. Equal scores are refused together."""
    order = np.argsort(scores)
    scores, is_right = scores[order], is_right[order]
    thresholds = scores[(_REFUSED_SHARES * len(scores)).astype(int)]
    counts = np.unique(np.searchsorted(scores, thresholds)).tolist()
    return [_Point(count / len(scores), float(is_right[count:].mean())) for count in counts]


def _rejection(outcomes: Outcomes, is_refused: np.ndarray) -> dict[str, Any]:
    """Returns what `--reject` would do to these images. It has no point on the plot if it refuses them all."""
    kept = outcomes.is_right[~is_refused]
    is_unknown = outcomes.given >= outcomes.probabilities.shape[1]
    return {
        "share": _MARKED_REJECT,
        "refused": int(is_refused.sum()),
        "refused_unknown": int(is_refused[is_unknown].sum()),
        "point": _Point(float(is_refused.mean()), float(kept.mean())) if len(kept) else None,
    }


def _percent(share: float) -> str:
    """Formats a share, and never rounds it to all or to none."""
    if 0 < share < _SMALLEST_SHARE:
        return f"under {_SMALLEST_SHARE:.1%}"
    if 1 - _SMALLEST_SHARE < share < 1:
        return f"over {1 - _SMALLEST_SHARE:.1%}"
    return f"{share:.0%}" if share in (0, 1) else f"{share:.1%}"


def _counted(count: int, one: str, several: str | None = None) -> str:
    return f"1 {one}" if count == 1 else f"{count:,} {several or one + 's'}"
