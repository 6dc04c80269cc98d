"""Whether the default classifier keeps its word on later images: `python -m benchmarks.promises NAME DATA`.

Every figure comes from whole fits of a classifier, by way of the feature cache.
"""

import argparse
import collections
import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import run_one_of
from benchmarks.domains import NUM_QUERIES, TUNING, format_by_domain
from benchmarks.timing import run_ifr
from ifr_jax import Queries, Support
from ifr_jax.backbones.loading import as_backbone, quick_name
from ifr_jax.classifier import Settings
from ifr_jax.classifier.calibration import cross_validate
from ifr_jax.classifier.fitting import fit_changed
from ifr_jax.classifier.inputs import Labelled, choose_decoding, read_labelled
from ifr_jax.classifier.predicting import Model, predict_on_host, softmax, with_features
from ifr_jax.classifier.report import Report
from ifr_jax.core.outputs import POOLED
from ifr_jax.features.cache import Request
from ifr_jax.features.decoding import Source
from ifr_jax.features.embedder import Embedder, View
from ifr_jax.features.store import FeatureStore
from ifr_jax.methods import Pyramid, PyramidPool
from ifr_jax.methods.pyramid_features import STAGES, VIEWS, Stages
from ifr_jax.runtime.compilation import cache_programs

SHOTS, SHARE, MAX_CLASSES = 5, 0.05, 12
NUM_LABELLED = 10  # Supports are drawn from so many images of a class, since each one's views must be embedded.
NUM_TRACKS = 3  # Or from five frames of each of so many tracks.
POOL_SIZE = 192

Figures = Iterator[tuple[str, Any]]


class Collection(NamedTuple):
    """Embedded images. Those that may be labelled, `shelves` [classes, images], have views too."""

    images: Sequence[Source]
    labels: np.ndarray
    shelves: np.ndarray
    stages: Stages
    pooled: np.ndarray
    embedder: Embedder

    @classmethod
    def of(cls, images: Sequence[Source], labels: np.ndarray, shelves: np.ndarray, embedder: Embedder) -> "Collection":
        def read(store: FeatureStore, everything: np.ndarray) -> tuple[Stages, np.ndarray]:
            views = [View(0, 0, (name,)) for name in VIEWS]
            store.embed([Request(STAGES, shelves.ravel(), view) for view in views])
            viewed = np.where(np.isin(everything, shelves), everything, shelves[0, 0])
            stages = store.read(everything, STAGES)
            groups = tuple(store.read(viewed, STAGES, view).groups for view in views)
            return stages.replace(views=groups), store.read(everything, POOLED)

        decoding = choose_decoding(images, embedder.preprocessing)
        return cls(
            images, labels, shelves, *with_features(images, embedder, decoding, (STAGES, POOLED), read), embedder
        )

    def plain(self, images: np.ndarray) -> Stages:
        return jax.tree.map(lambda x: x[images], self.stages.replace(views=()))

    def support(self, images: np.ndarray, size: int) -> Support:
        """Pads the images and the classes, so that all domains share a program."""
        rows = np.resize(images, size)
        features = jax.tree.map(lambda x: x[rows], self.stages)
        return Support(features, self.labels[rows], MAX_CLASSES, mask=np.arange(size) < len(images))

    def draw(self, shots: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Returns a support [classes, shots], and all the other images in a random order."""
        support = rng.permuted(self.shelves, axis=1)[:, :shots]
        return support, rng.permutation(np.setdiff1d(np.arange(len(self.labels)), support))

    def fit(self, images: np.ndarray) -> tuple[Model, Report]:
        """The classifier is shown no file's name."""
        sources = [self.images[image]._replace(name=f"number {place}") for place, image in enumerate(images.ravel())]
        labelled = Labelled(sources, self.labels[images.ravel()].tolist())
        settings = Settings("pyramid", self.embedder.backbone, None, None, False, 0)
        decoding = choose_decoding(sources, self.embedder.preprocessing)
        return fit_changed(settings, None, {}, labelled, self.embedder, decoding)

    def answers(self, model: Model, images: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns for each image whether it is labelled rightly, the label's probability, and its familiarity."""
        answers = model.answer_features(self.plain(images), self.pooled[images], 64)
        chances = softmax(np.array([answer.logits for answer in answers]))
        is_right = np.array(model.labels)[chances.argmax(axis=1)] == self.labels[images]
        return is_right, chances.max(axis=1), np.array([answer.familiarity for answer in answers])


def _parse(parser: argparse.ArgumentParser, draws: int) -> tuple[argparse.Namespace, Embedder]:
    parser.add_argument("data", type=Path, help="a folder that holds the domains")
    parser.add_argument("--domains", nargs="+", default=TUNING)
    parser.add_argument("--backbone", default="accurate")
    parser.add_argument("--draws", type=int, default=draws, help="for each domain")
    flags = parser.parse_args()
    cache_programs()
    return flags, Embedder(as_backbone(quick_name(flags.backbone)))


def _on_domains(parser: argparse.ArgumentParser, draws: int, measure: Callable[..., Figures]) -> None:
    """Prints the mean of each figure that `measure(a domain, another, a generator)` yields, and each domain's."""
    flags, embedder = _parse(parser, draws)

    def embed(name: str) -> Collection:
        images, labels, *_ = read_labelled(flags.data / name, None, "train")
        numbers = np.unique(labels, return_inverse=True)[1]
        shelves = np.array([np.flatnonzero(numbers == k)[:NUM_LABELLED] for k in range(numbers.max() + 1)])
        return Collection.of(images, numbers, shelves, embedder)

    domains, rng = list(map(embed, flags.domains)), np.random.default_rng(0)
    found: dict[str, dict[int, list[float]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for place, domain in enumerate(domains):
        for draw in range(flags.draws):
            other = domains[(place + 1 + draw % max(1, len(domains) - 1)) % len(domains)]
            for title, figure in measure(domain, other, rng):
                found[title][place].append(100 * figure)
    for title, by_domain in found.items():
        print(f"{title}: {format_by_domain(by_domain.values())}")


def _promise(report: Report, truth: float) -> Figures:
    estimate = report.estimate
    yield "accuracy on later images", truth
    yield "cross-validated accuracy", report.accuracy
    yield "fits that decline", estimate is None
    yield "truth below the interval", estimate is not None and truth < estimate.low
    if estimate is not None:
        yield from zip(("estimate", "low end", "high end"), estimate, strict=True)
        yield "truth in the interval", estimate.low <= truth <= estimate.high
        yield "distance from the estimate to the truth", abs(estimate.accuracy - truth)


def views(parser: argparse.ArgumentParser) -> None:
    """What the views of the labelled images gain, at one and five shots."""

    def measure(domain: Collection, _: Collection, rng: np.random.Generator) -> Figures:
        for shots in parser.parse_args().shots:
            images, others = domain.draw(shots, rng)
            queries, support = others[:POOL_SIZE], domain.support(images.ravel(), MAX_CLASSES * shots)
            states = map(Pyramid().fit, (support.replace(features=support.features.replace(views=())), support))
            predicted = (np.argmax(Pyramid().predict(state, domain.plain(queries)), axis=1) for state in states)
            without, with_views = (np.mean(own == domain.labels[queries]) for own in predicted)
            yield f"{shots}-shot, without views", without
            yield f"{shots}-shot, with views", with_views
            yield f"{shots}-shot, gain", with_views - without

    parser.add_argument("--shots", type=int, nargs="+", default=[1, SHOTS])
    _on_domains(parser, 100, measure)


def estimates(parser: argparse.ArgumentParser) -> None:
    """The estimate after five random images of each class, and what `--reject 0.05` refuses."""

    def measure(domain: Collection, other: Collection, rng: np.random.Generator) -> Figures:
        images, later = domain.draw(SHOTS, rng)
        model, report = domain.fit(images)
        is_right, sureness, familiarity = domain.answers(model, later)
        yield from _promise(report, is_right.mean())
        yield "accuracy that the confidences imply", sureness.mean()
        yield "known images refused", np.mean(familiarity < SHARE)
        strangers = rng.permutation(len(other.labels))[:64]
        yield "other domains' images refused", np.mean(other.answers(model, strangers)[2] < SHARE)

        absent = rng.integers(len(images))
        familiarity = domain.answers(domain.fit(np.delete(images, absent, axis=0))[0], later)[2]
        yield "a held-out class refused", np.mean(familiarity[domain.labels[later] == absent] < SHARE)
        yield "a held-out class, AUROC", roc_auc_score(domain.labels[later] != absent, familiarity)

    _on_domains(parser, 20, measure)


def pools(parser: argparse.ArgumentParser) -> None:
    """What each kind of unlabelled images gains. Five shots are weighed by five folds, as a classifier's are."""

    def measure(domain: Collection, other: Collection, rng: np.random.Generator, shots: int) -> Figures:
        images, rest = domain.draw(shots, rng)
        by_class = [rest[domain.labels[rest] == k] for k in rng.permutation(len(images))]

        def taken(counts: Sequence[int] | np.ndarray, start: int = 0) -> np.ndarray:
            return np.concatenate([own[start : start + count] for own, count in zip(by_class, counts, strict=False)])

        even = [NUM_QUERIES] * len(images)
        half, uneven = even[: len(images) // 2], rng.multinomial(sum(even), rng.dirichlet([2] * len(images)))
        strangers = other.plain(rng.permutation(len(other.labels))[: min(sum(even) // 2, POOL_SIZE - sum(even) + 64)])
        kinds = {
            "the queries, balanced": (taken(even), taken(even)),
            "the queries, in Dirichlet shares": (taken(uneven), taken(uneven)),
            "the queries, with half of the classes absent": (taken(half), taken(half)),
            "the queries and strangers": (taken(even), taken(even)),
            "other images of every class": (taken(even, NUM_QUERIES), taken(even)),
            "other images of half of the classes": (taken(half, NUM_QUERIES), taken(even)),
        }
        support = domain.support(images.ravel(), MAX_CLASSES * shots)
        alone, folds = Pyramid().fit(support), np.full(images.size, -1)
        for name, (unlabelled, queries) in kinds.items():
            pool = domain.plain(unlabelled)
            if "strangers" in name:
                pool = jax.tree.map(lambda *parts: np.vstack(parts), pool, strangers)
            size, rows = len(pool.groups[0]), np.arange(POOL_SIZE + 64)
            padded = Queries(jax.tree.map(lambda x, rows=rows % size: x[rows], pool), rows < size)
            if shots > 1:
                folds = np.arange(images.size) % shots
            state, *_ = cross_validate(PyramidPool(), support, padded, None, domain.pooled[:0], folds, 0)
            logits = (predict_on_host(Pyramid(), own, domain.plain(queries), 64) for own in (alone, state))
            without, with_pool = (np.mean(own.argmax(axis=1) == domain.labels[queries]) for own in logits)
            yield f"{shots}-shot, {name}", with_pool - without

    parser.add_argument("--shots", type=int, default=1)
    _on_domains(parser, 40, functools.partial(measure, shots=parser.parse_known_args()[0].shots))


def tracks(parser: argparse.ArgumentParser) -> None:
    """The estimate after five frames from one or two tracks of each of 12 traffic signs, tested on other tracks."""
    flags, embedder = _parse(parser, 20)
    images, labels, *_ = read_labelled(flags.data / "traffic_sign", None, "train")
    by_track: dict[str, dict[str, list[Source]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for image, label in zip(images, labels, strict=True):
        by_track[label][Path(image.name).name.partition("_")[0]].append(image)
    filmed = [list(own.values()) for own in by_track.values() if min(map(len, own.values())) >= SHOTS]

    rng, shelves, kept, numbers = np.random.default_rng(0), [], list[Source](), list[int]()
    for number, own in enumerate(filmed):
        shelves.append(len(kept) + np.arange(NUM_TRACKS * SHOTS))
        kept += [track[frame] for track in own[:NUM_TRACKS] for frame in rng.permutation(len(track))[:SHOTS]]
        kept += [frame for track in own[NUM_TRACKS:] for frame in track][::2]
        numbers += [number] * (len(kept) - len(numbers))
    signs = Collection.of(kept, np.array(numbers), np.array(shelves), embedder)

    for count in (1, 2):
        found = collections.defaultdict(list)
        for _ in range(flags.draws):
            classes = rng.permutation(len(shelves))[:MAX_CLASSES]
            frames = rng.permuted(signs.shelves[classes].reshape(-1, NUM_TRACKS, SHOTS), axis=2)
            labelled = np.array([rng.permutation(own)[np.arange(SHOTS) % count, np.arange(SHOTS)] for own in frames])
            later = np.setdiff1d(np.flatnonzero(np.isin(signs.labels, classes)), signs.shelves)
            model, report = signs.fit(labelled)
            is_right, sureness, familiarity = signs.answers(model, later)
            others = {"accuracy that the confidences imply": sureness.mean(), "refused": np.mean(familiarity < SHARE)}
            for title, figure in (*_promise(report, is_right.mean()), *others.items()):
                found[title].append(100 * figure)
        for title, figures in found.items():
            print(f"{count} a class, {title}: {np.mean(figures):.1f}")


def many_classes(parser: argparse.ArgumentParser) -> None:
    """The time and memory of `ifr fit` on five images of many of Omniglot's characters, once they are embedded."""
    parser.add_argument("data", type=Path, help="a folder that holds omniglot and omniglot_train")
    parser.add_argument("--backbone", default="fast")
    parser.add_argument("--image-size", default="64", help="which does not change the fit's own work")
    parser.add_argument("--classes", type=int, nargs="+", default=[200, 1000])
    parser.add_argument("--runs", type=int, default=2, help="the first fills the caches")
    flags = parser.parse_args()
    characters = [own for name in ("omniglot_train", "omniglot") for own in sorted((flags.data / name).glob("*/*/"))]
    for count in flags.classes:
        with tempfile.TemporaryDirectory() as scratch:
            rows = [f"{file.absolute()},{k}" for k in range(count) for file in sorted(characters[k].iterdir())[:SHOTS]]
            (listed := Path(scratch, "labels.csv")).write_text("\n".join(["path,label", *rows]))
            options = f"--output={scratch}/model", f"--backbone={flags.backbone}", f"--image-size={flags.image_size}"
            for _ in range(flags.runs):
                figures = run_ifr("fit", str(listed), *options)
                print("{:,} classes: {:.1f} s, {:.1f} s of CPU, peak {:,.0f} MB".format(count, *figures), flush=True)


if __name__ == "__main__":
    run_one_of(views, estimates, pools, tracks, many_classes)
