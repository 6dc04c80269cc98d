"""Looks for defects in a classifier that has a normal class.

An image is resized to a grid of tiles, and each of its patches is compared with a bank of good ones (`core.anomaly`).
With examples of defects, the method's own logits are added as far as held-out images bear them out. The sum is divided
by a threshold that is set on held-out good images, so that an anomaly above 1 flags the image.

So that it can be fitted again without its images, it keeps all the patches of a few good ones, the references, and the
strangest patches of some others. Both are those with the smallest digests, so the order of arrival does not matter.
"""

import dataclasses
import functools
import itertools
import logging
import math
import numbers
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from ifr_jax.backbones.contract import Backbone
from ifr_jax.backbones.preprocessing import as_fractions
from ifr_jax.classifier import Settings
from ifr_jax.classifier.examples import Example
from ifr_jax.classifier.labels import UNKNOWN, as_list, find_classes
from ifr_jax.classifier.similarity import unit_rows
from ifr_jax.core import anomaly
from ifr_jax.core.outputs import MAPS, Readout
from ifr_jax.errors import InputError, first_few
from ifr_jax.features.embedder import features_of
from ifr_jax.runtime.devices import pipeline
from ifr_jax.runtime.kernels import runs_of
from ifr_jax.runtime.precision import full_precision
from ifr_jax.runtime.progress import progress_bar
from ifr_jax.storage.arrays import Tensors

if TYPE_CHECKING:
    from ifr_jax.classifier.predicting import Model

USUAL_THRESHOLD = 0.3
"""The guess without two good images. An anomaly is a distance over the threshold, so a lower one magnifies rounding."""

_ENLARGEMENT, _USUAL_SIDE = 1.5, 336  # A tile's side is so many times the backbone's own, up to the usual one.
_MOST_SHRINKING = 2.3  # The pixels of an image for each of a tile, before the number of tiles is rounded.
_LEEWAY, _MOST_STRETCH = 0.35, 2  # What is left over of a tile before it gets its own, and when a grid no longer fits.
_MAX_TILES = 16
_REFERENCE_TILES, _KEPT_TILES = 64, 1024  # The second is for good images, and again for defective ones.
_MAX_VIEWS, _TURN = 16, 137.5  # The golden angle spreads any number of views evenly.
_TURNS_GAIN = 0.05  # Turned views are used if they lower the held-out scores by this share.
_BANK_SIZE, _BANK_STEP = 8192, 1024
_NUM_STRANGEST = 32
_STRANGEST = -1  # In place of the number of a view.
_NUM_SAMPLES, _CELLS = 5, 24  # The good images that decide the layout, and the cells to a tile's side in doing so.
_ONE_PRODUCT = 0.7  # The cosine of pooled features that most images of one product have to another.
_TINY = 1e-4
_USUAL_OF_METHOD, _USUAL_OF_PATCHES = 1.0, 2.0  # In deviations between good and defective images.
_MAX_RATIO, _SLOPES = 4, (1.0, 20.0)
_NORMAL = statistics.NormalDist()
_NORMAL_NAMES = {"good", "ok", "okay", "normal", "pass", "passed", "intact", "defectfree", "nodefect", "nondefective"}
_QUIET_SECONDS = 3

Loader = Callable[[Example], Image.Image | None]
"""Reads an example's image at its full size, if it can still be had."""

_log = logging.getLogger(__name__)
_distances, score_of = jax.jit(anomaly.patch_distances), jax.jit(anomaly.image_score)
_contrasts = jax.jit(anomaly.contrasts, static_argnums=(1, 2))


class Patches(NamedTuple):
    """P patches of an image: their unit vectors [P, C], how much each counts, and the view that each is from."""

    vectors: np.ndarray
    weights: np.ndarray
    views: np.ndarray

    def take(self, rows: np.ndarray) -> "Patches":
        return Patches(*(column[rows] for column in self))

    @staticmethod
    def joined(parts: Sequence["Patches"]) -> "Patches":
        return Patches(*map(np.concatenate, zip(*parts, strict=True)))


@dataclasses.dataclass(frozen=True, eq=False)
class Scanner:
    """Turns an image into a map of patches, tile by tile.

    Attributes:
        network, overview: The classifier's backbone as it was published, at the size of a tile and at its own.
        rows, columns: Of tiles, for an image that is shaped about like the good ones.
        is_plain: Whether those show a part on a plain background, which then counts less.
    """

    network: Backbone
    overview: Backbone
    rows: int = 1
    columns: int = 1
    is_plain: bool = False

    @classmethod
    def of(cls, backbone: Backbone, *layout: Any) -> Self:
        return cls(backbone.enlarged(_ENLARGEMENT, _USUAL_SIDE), backbone.enlarged(1, _USUAL_SIDE), *layout)

    def suited_to(self, images: Sequence[Image.Image], is_tiled: bool) -> Self:
        """Returns the scanner with the grid and the background of these good images."""
        width, height = np.median([image.size for image in images], axis=0)
        covered = np.clip(min(width, height), self.side / _ENLARGEMENT, self.side * _MOST_SHRINKING)
        rows, columns = _grid(height / covered, width / covered) if is_tiled else (1, 1)
        tiled = dataclasses.replace(self, rows=rows, columns=columns)
        cells = min(_CELLS, self.side) * np.array([rows, columns])
        contrasts = [_contrasts(as_fractions(tiled.resized(image)), *cells.tolist()) for image in images]
        are_plain = [anomaly.has_plain_background(contrast) for contrast in contrasts]
        return dataclasses.replace(tiled, is_plain=bool(np.mean(are_plain) > 1 / 2))

    @property
    def side(self) -> int:
        return self.network.preprocessing.image_size

    def resized(self, image: Image.Image) -> np.ndarray:
        """Returns the pixels of whole tiles. An image that the usual grid would squash gets a grid of its own."""
        rows, columns = self.rows, self.columns
        if not 1 / _MOST_STRETCH <= (image.width / columns) / (image.height / rows) <= _MOST_STRETCH:
            covered = min(image.size) / min(rows, columns)
            rows, columns = _grid(image.height / covered, image.width / covered)
        return np.asarray(image.resize((columns * self.side, rows * self.side), Image.Resampling.BICUBIC))

    def read(self, pixels: Any) -> tuple[jax.Array, jax.Array]:
        """Returns the vectors [H, W, C] and the weights [H, W] of such pixels' patches. It may be traced."""
        tiles = pixels.reshape(len(pixels) // self.side, self.side, -1, self.side, 3).swapaxes(1, 2)
        network, overview = self._on_device if isinstance(pixels, np.ndarray) else (self.network, self.overview)
        maps = [[_embed(network, tile, anomaly.PATCHES) for tile in row] for row in tiles]
        whole = _embed(overview, _shrunk(pixels, overview.preprocessing.image_size), MAPS)
        return _stitched(maps, whole, pixels, self.is_plain)

    def scan(self, image: Image.Image) -> tuple[np.ndarray, np.ndarray]:
        with full_precision():
            return jax.device_get(self.read(self.resized(image)))

    def view(self, image: Image.Image, number: int) -> Patches:
        """Returns the patches of an image, which is turned unless the number is 0. A turned one has no background."""
        if number:
            pixels = np.asarray(image)
            rim = np.concatenate([pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]])
            colour = tuple(np.median(rim, axis=0).astype(int).tolist())
            image = image.rotate(number * _TURN, Image.Resampling.BICUBIC, fillcolor=colour)
        vectors, weights = self.scan(image)
        rows = vectors.reshape(weights.size, -1).astype(np.float16)
        patches = Patches(rows, weights.ravel(), np.full(weights.size, number, np.int8))
        return patches.take(patches.weights > anomaly.BACKGROUND_WEIGHT) if number else patches

    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves out the networks' quick forms, which may not be copied or pickled."""
        return type(self), (self.network, self.overview, self.rows, self.columns, self.is_plain)

    @functools.cached_property
    def _on_device(self) -> list[Backbone]:
        return [own.for_device(own.preprocessing.image_size) for own in (self.network, self.overview)]


@functools.partial(jax.jit, static_argnums=2)
def _embed(network: Backbone, pixels: jax.Array, readout: Readout) -> jax.Array:
    return features_of(network, pixels[None], [readout])[0][0]


@functools.partial(jax.jit, static_argnums=1)
def _shrunk(pixels: jax.Array, side: int) -> jax.Array:
    return jax.image.resize(as_fractions(pixels), (side, side, 3), "cubic")


@functools.partial(jax.jit, static_argnums=3)
def _stitched(maps: list[list[Any]], whole: jax.Array, pixels: Any, is_plain: bool) -> tuple[jax.Array, jax.Array]:
    vectors = anomaly.with_overview(jnp.vstack([jnp.hstack(row) for row in maps]), whole)
    contrast = anomaly.contrasts(as_fractions(pixels), *vectors.shape[:2])
    return vectors, anomaly.part_weights(contrast) if is_plain else jnp.ones_like(contrast)


def _grid(height: float, width: float) -> tuple[int, int]:
    """Rounds an image's sides, which are given in tiles. If that makes too many, the tiles grow."""
    rows, columns = (max(1, math.ceil(side - _LEEWAY)) for side in (height, width))
    return (rows, columns) if rows * columns <= _MAX_TILES else _grid(0.95 * height, 0.95 * width)


class Bank(NamedTuple):
    """Good patches as columns [C, M], and the group of images that each is from."""

    vectors: jax.Array
    groups: np.ndarray

    @classmethod
    def of(cls, patches: Patches, groups: np.ndarray, size: int) -> Self:
        """Draws up to so many, but fewer of a background and of turned views. Repeats fill it up to a round size."""
        chances = patches.weights**2 * np.where(patches.views > 0, 1 / 2, 1)
        drawn = np.argsort(np.random.default_rng(0).exponential(size=len(groups)) / chances)[:size]
        rows = np.resize(drawn, _BANK_STEP * math.ceil(len(drawn) / _BANK_STEP))
        with jax.ensure_compile_time_eval():  # An export may be the first to ask for it.
            return cls(jax.device_put(patches.vectors[rows].T.astype(np.float32, order="C")), groups[rows])

    def distances(self, vectors: np.ndarray, without: int = -1) -> np.ndarray:
        """Returns each patch's distance [P] from the bank without one of its groups."""
        runs = runs_of(vectors.astype(np.float32), len(vectors) // math.ceil(len(vectors) / _BANK_STEP) + 1)
        with full_precision():
            return np.concatenate([_distances(run, self.vectors, self.groups != without) for run in runs])

    def score(self, patches: Patches, without: int) -> float:
        """Returns an image's score, as it is upright; or NaN if the bank has no other group."""
        if np.all(self.groups == without):
            return np.nan
        upright = patches.take(patches.views <= 0)
        return float(score_of(upright.weights * self.distances(upright.vectors, without)))


@dataclasses.dataclass(frozen=True, eq=False)
class Defects:
    """What a classifier knows of its normal class, and has kept of its N examples' patches.

    Attributes:
        normal, is_named: That class's place among the labels, and whether the user chose it.
        false_alarms: The share of good images that is to be flagged.
        patches, owners: All that is kept, and the example that each patch is from.
        groups: For each example, a number that it shares with those that are held out with it.
        uses_turns: Whether the bank has patches of turned views.
        scores: Each example's score [N] by the patches of other groups, or NaN.
        worth, usual_odds: What a unit of the method's log-odds of a defect adds to a score, and those of good images.
        threshold: The score that is an anomaly of 1. Without two good images it is a guess.
        slope: From an anomaly to the log-odds of a defect. At 0, the method alone decides the labels.
    """

    scanner: Scanner
    normal: int
    is_named: bool
    false_alarms: float
    patches: Patches
    owners: np.ndarray
    groups: np.ndarray
    uses_turns: bool = True
    scores: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    worth: float = 0.0
    usual_odds: float = 0.0
    threshold: float = USUAL_THRESHOLD
    slope: float = 0.0

    @functools.cached_property
    def bank(self) -> Bank:
        views = self.patches.views
        is_used = views >= 0 if self.uses_turns else views == 0
        size = _BANK_SIZE * (1 if self.scanner.rows * self.scanner.columns < 4 else 2)
        return Bank.of(self.patches.take(is_used), self.groups[self.owners[is_used]], size)

    def map_of(self, image: Image.Image, without: int = -1) -> np.ndarray:
        """Returns each patch's anomaly [H, W], by the good images that are not of one group."""
        vectors, weights = self.scanner.scan(image)
        distances = self.bank.distances(vectors.reshape(weights.size, -1), without)
        return weights * distances.reshape(weights.shape) / self.threshold

    def traced_map(self, pixels: jax.Array) -> jax.Array:
        """Does the same as a pure function of `Scanner.resized`'s pixels."""
        vectors, weights = self.scanner.read(pixels)
        return weights * anomaly.patch_distances(vectors, self.bank.vectors) / self.threshold

    def odds(self, logits: Any) -> Any:
        """Returns by how much the likeliest defect's logit exceeds the normal one."""
        is_normal = np.arange(logits.shape[-1]) == self.normal
        return jnp.where(is_normal, -jnp.inf, logits).max(axis=-1) - logits[..., self.normal]

    def anomaly_of(self, score: Any, logits: Any) -> Any:
        """Adds what the method's calibrated logits say to the score of an anomaly map."""
        return score + self.worth * (self.odds(logits) - self.usual_odds) / self.threshold if self.worth else score

    def decided(self, logits: Any, anomalies: Any) -> Any:
        """Returns logits in which the normal class wins up to an anomaly of 1. The method tells the defects apart."""
        if not self.slope:
            return logits
        change = self.odds(logits) - self.slope * (anomalies - 1)
        return logits + change[..., None] * (np.arange(logits.shape[-1]) == self.normal)

    def judge(self, anomaly_map: Any, logits: Any) -> tuple[Any, Any]:
        """Returns an image's anomaly and its final logits, given its map and the method's calibrated logits."""
        found = self.anomaly_of(score_of(anomaly_map), logits)
        return found, self.decided(logits, found)

    def held_out(self, logits: np.ndarray) -> np.ndarray:
        """Returns each example's anomaly or NaN, given the method's calibrated held-out logits [N, K]."""
        alone = self.scores / self.threshold
        return np.where(np.isnan(logits[:, 0]), alone, self.anomaly_of(alone, logits))

    def packed(self) -> tuple[Tensors, dict[str, Any]]:
        """Returns its arrays, and the rest as JSON."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        arrays = fields.pop("patches")._asdict() | {name: fields.pop(name) for name in ("owners", "groups", "scores")}
        scanner = fields.pop("scanner")
        return arrays, fields | {"layout": [scanner.rows, scanner.columns, scanner.is_plain]}

    @classmethod
    def restore(cls, arrays: Tensors, described: dict[str, Any], backbone: Backbone) -> Self:
        """Undoes `packed`."""
        fields: Any = {**described, **arrays}
        patches = Patches(*map(fields.pop, Patches._fields))
        return cls(Scanner.of(backbone, *fields.pop("layout")), patches=patches, **fields)


def sounds_normal(label: Any) -> bool:
    return "".join(filter(str.isalpha, str(label).lower())) in _NORMAL_NAMES


def check_normal(settings: Settings, labels: Sequence[Any]) -> int | None:
    """Returns the place of the class that the user has named as normal, if any."""
    if not (isinstance(share := settings.false_alarms, numbers.Real) and 0 < float(share) <= 1 / 2):
        raise InputError(f"The share of false alarms must be above 0 and at most 0.5, such as 0.05, not {share!r}.")
    place = None if settings.normal is None else find_classes(as_list([settings.normal]), labels).item()
    if place == UNKNOWN:
        raise InputError(f"There is no class {settings.normal!r} to be normal; name one of {first_few(labels)}.")
    return place


def fit_defects(model: "Model", settings: Settings, load: Loader, earlier: "Model | None") -> Defects | None:
    """Fits to a model's examples, if a class is named as normal or is the only one. An only `good` stays normal."""
    place = check_normal(settings, model.labels)
    if place is None and len(model.labels) == 1:
        place = 0
    elif place is None and earlier is not None and earlier.defects is not None and not earlier.defects.is_named:
        if (label := earlier.labels[earlier.defects.normal]) in model.labels and sounds_normal(label):
            place = model.labels.index(label)
        else:
            _log.warning("With several classes it no longer looks for defects; to keep that, give --normal %s.", label)
    defects = None if place is None else _fit(model, place, settings, load, earlier)
    if defects is None and settings.normal is not None:
        raise InputError(f"No image of {settings.normal} can be read, to learn its patches; add some, or fit again.")
    return defects


def _fit(model: "Model", place: int, settings: Settings, load: Loader, earlier: "Model | None") -> Defects | None:
    """Returns None if no good image's patches can be had."""
    is_named, false_alarms = settings.normal is not None, float(settings.false_alarms)
    by_digest = sorted(range(model.num_images), key=lambda row: model.examples[row].digest)
    is_good = model.numbers == place
    good, defective = ([row for row in by_digest if is_good[row] == wanted] for wanted in (True, False))
    known: dict[bytes, Patches] = {}
    if earlier is not None and (old := earlier.defects) is not None:
        scanner = old.scanner
        known = {earlier.examples[row].digest: old.patches.take(old.owners == row) for row in np.unique(old.owners)}
    else:
        samples = list(itertools.islice(filter(None, (load(model.examples[row]) for row in good)), _NUM_SAMPLES))
        if not samples:
            return None
        scanner = Scanner.of(model.backbone).suited_to(samples, is_named or _is_one_product(model.vectors))
    num_tiles = scanner.rows * scanner.columns
    good, defective = good[: _KEPT_TILES // num_tiles], defective[: _KEPT_TILES // num_tiles]

    # The bank is drawn from the references' views. Any other image is reduced to the patches that are farthest from it.
    num_references = min(len(good), _REFERENCE_TILES // num_tiles)
    num_views = min(_MAX_VIEWS, _REFERENCE_TILES // num_tiles // max(1, num_references)) if scanner.is_plain else 1

    def views_of(row: int, count: int) -> Patches | None:
        return _views(scanner, known.get(model.examples[row].digest), lambda: load(model.examples[row]), count)

    found = _each("learning the good images", lambda row: views_of(row, num_views), good[:num_references])
    kept = {row: own for row, own in found if own.views.max() >= 0}
    if not kept:
        return None
    groups = model.held_together if len(set(model.held_together[list(kept)])) > 1 else np.arange(model.num_images)
    defects = _with_or_without_turns(Defects(scanner, place, is_named, false_alarms, *_table(kept), groups), kept)

    def strangest(row: int) -> Patches | None:
        if (own := known.get(model.examples[row].digest) or views_of(row, 1)) is None:
            return None
        own = own.take(own.views <= 0)
        order = np.argsort(-own.weights * defects.bank.distances(own.vectors, groups[row]))[:_NUM_STRANGEST]
        return own.take(order)._replace(views=np.full(len(order), _STRANGEST, np.int8))

    others = dict(_each("trying the others", strangest, [row for row in good + defective if row not in kept]))
    scores = defects.scores.copy()
    scores[list(others)] = [defects.bank.score(own, groups[row]) for row, own in others.items()]
    patches, owners = _table(kept | others)
    return _calibrated(dataclasses.replace(defects, patches=patches, owners=owners, scores=scores), model)


def _is_one_product(vectors: np.ndarray) -> bool:
    """An only class may be one of ordinary photographs, on which many tiles would be wasted."""
    directions = unit_rows(vectors[:_KEPT_TILES])
    return len(vectors) < 2 or np.median(np.sort(directions @ directions.T)[:, -2]) >= _ONE_PRODUCT


def _views(scanner: Scanner, had: Patches | None, load: Callable[[], Image.Image | None], count: int) -> Patches | None:
    """Returns an image's first views. It reads the image only if some were not kept, and does without if it must."""
    had = None if had is None else had.take(had.views < count)
    first = 0 if had is None else had.views.max() + 1
    if first == count or (image := load()) is None:
        return had
    new = [scanner.view(image, number) for number in range(first, count)]
    return Patches.joined([had, *new] if had is not None and first else new)


def _each(title: str, work: Callable[[int], Patches | None], rows: list[int]) -> Iterator[tuple[int, Patches]]:
    with progress_bar(title, len(rows), "image", delay=_QUIET_SECONDS) as bar:
        for row, patches in zip(rows, pipeline(work, rows), strict=True):
            bar.update()
            if patches is not None:
                yield row, patches


def _table(kept: dict[int, Patches]) -> tuple[Patches, np.ndarray]:
    return Patches.joined(list(kept.values())), np.repeat(list(kept), [len(own.views) for own in kept.values()])


def _with_or_without_turns(defects: Defects, references: dict[int, Patches]) -> Defects:
    """Scores the references, each held out. Turned views hide defects, so they go unless parts come at any angle."""

    def scored(uses_turns: bool) -> Defects:
        trial = dataclasses.replace(defects, uses_turns=uses_turns, scores=np.full(len(defects.groups), np.nan))
        trial.scores[list(references)] = [trial.bank.score(own, trial.groups[row]) for row, own in references.items()]
        return trial

    if not defects.patches.views.any():
        return scored(False)
    upright, turned = scored(False), scored(True)
    return upright if np.nansum(turned.scores) > (1 - _TURNS_GAIN) * np.nansum(upright.scores) else turned


def _calibrated(defects: Defects, model: "Model") -> Defects:
    """Weighs the method against the patches, and then sets the threshold and the slope, all on held-out images."""
    logits, is_good = model.held_out_logits, model.numbers == defects.normal
    is_scored = ~np.isnan(defects.scores)
    is_tested = is_scored & ~np.isnan(logits[:, 0])
    if min(np.sum(is_tested & is_good), np.sum(is_tested & ~is_good)) > 1:
        odds = np.asarray(defects.odds(logits[is_tested]))
        worth = worth_of(odds, defects.scores[is_tested], is_good[is_tested])
        defects = dataclasses.replace(defects, worth=worth, usual_odds=float(odds[is_good[is_tested]].mean()))
    if np.sum(is_scored & is_good) < 2:
        return defects
    totals = defects.held_out(logits)[is_scored] * defects.threshold
    threshold = max(threshold_of(totals[is_good[is_scored]], defects.false_alarms), _TINY)
    slope = _slope(totals / threshold, is_good[is_scored]) if len(model.labels) > 1 else 0.0
    return dataclasses.replace(defects, threshold=threshold, slope=slope)


def threshold_of(scores: np.ndarray, share: float) -> float:
    """Returns the score that a new good image exceeds with this chance, given those of two or more held-out ones.

    It is as likely to fall in any of the N + 1 gaps that they leave. A share below one gap's takes a normal tail.
    """
    threshold = float(np.quantile(scores, 1 - share, method="weibull"))
    if len(scores) >= images_needed(share):
        return threshold
    deviations = _NORMAL.inv_cdf(1 - share) * math.sqrt(1 + 1 / len(scores))
    return max(threshold, float(scores.mean() + deviations * scores.std(ddof=1)))


def images_needed(share: float) -> int:
    """Returns how many held-out good images it takes to set a threshold for this share of false alarms."""
    return math.ceil(1 / share) - 1


def worth_of(odds: np.ndarray, scores: np.ndarray, is_good: np.ndarray) -> float:
    """Returns the factor by which to add the method's held-out log-odds to the patches' held-out scores.

    Each counts by the square of how far it parts the two kinds of image. With a few defects that is mostly chance, so
    it is drawn towards what is usual.
    """
    num_good, num_defective = is_good.sum(), np.sum(~is_good)
    evidence = num_good * num_defective / len(is_good)

    def parting(values: np.ndarray, usual: float) -> float:
        """Returns the distance in deviations between two normal distributions that would be ranked as well."""
        wins = np.sum(values[~is_good, None] > values[is_good])
        seen = math.sqrt(2) * _NORMAL.inv_cdf((wins + 1 / 2) / (num_good * num_defective + 1))
        return max((evidence * seen + usual) / (evidence + 1), 0)

    def noise(values: np.ndarray) -> float:
        """Returns the deviation among good images, drawn towards that of all. A glaring defect inflates the latter."""
        return math.sqrt((num_good * values[is_good].var() + values.var()) / (num_good + 1))

    ratio = parting(odds, _USUAL_OF_METHOD) / max(parting(scores, _USUAL_OF_PATCHES), _TINY)
    return float(min(ratio**2, _MAX_RATIO) * noise(scores) / max(noise(odds), _TINY))


def _slope(anomalies: np.ndarray, is_good: np.ndarray) -> float:
    """Returns what a unit of anomaly adds to the log-odds of a defect, as in linear discriminant analysis."""
    if is_good.all():
        return _SLOPES[0]
    good, defective = anomalies[is_good].mean(), anomalies[~is_good].mean()
    variance = np.var(anomalies - np.where(is_good, good, defective))
    return float(np.clip((defective - good) / max(variance, _TINY), *_SLOPES))
