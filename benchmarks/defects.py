"""How well and how quickly defects are found: `python -m benchmarks.defects NAME FOLDER ...`.

Each FOLDER has `good/` and a folder for each kind of defect, and FOLDER_masks may mark the defects. What the networks
compute of an image is kept in `--cache`, so that draws and commands share it. Nothing that is timed is kept.
"""

import argparse
import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from PIL import Image
from sklearn.metrics import roc_auc_score
from tabulate import tabulate

from benchmarks import run_one_of
from benchmarks.timing import medians
from ifr_jax import Classifier, load_backbone
from ifr_jax.backbones.loading import quick_name
from ifr_jax.classifier import defects
from ifr_jax.classifier.inputs import sources
from ifr_jax.classifier.predicting import Answer, answers_by_cache
from ifr_jax.storage.files import replacing

GOOD, SHOTS, EXAMPLES = "good", 8, 4
POOL, DRAWN_FROM, DEFECT_POOL = 20, 12, 8  # Good images that are no queries; those of them that are drawn; defects.


class Split(NamedTuple):
    """The files of a set, in a random order: those to fit to, and the queries."""

    good: list[Path]
    defective: list[Path]
    queries: list[Path]

    @classmethod
    def of(cls, folder: Path, count: int) -> "Split":
        """Takes up to `count` good queries, and as many defective ones."""
        files = sorted(folder.glob("*/*.*"))
        shuffled = [files[place] for place in np.random.default_rng(0).permutation(len(files))]
        good, defective = ([path for path in shuffled if is_defective(path) == wanted] for wanted in (False, True))
        return cls(good[:POOL], defective[:DEFECT_POOL], good[POOL:][:count] + defective[DEFECT_POOL:][:count])


def is_defective(path: Path) -> bool:
    return path.parent.name != GOOD


def auroc(queries: list[Path], scores: Any) -> float:
    return 100 * roc_auc_score(list(map(is_defective, queries)), scores)


def pixel_auroc(queries: list[Path], maps: list[np.ndarray]) -> float:
    """Returns NaN for a set without masks."""
    folder = Path(f"{queries[0].parents[1]}_masks")
    if not folder.is_dir():
        return np.nan
    masks = [
        np.asarray(Image.open(folder / path.parent.name / f"{path.stem}.png")) > 0 if is_defective(path) else 0 * own
        for path, own in zip(queries, maps, strict=True)
    ]
    return 100 * roc_auc_score(np.concatenate(masks, axis=None) > 0, np.concatenate(maps, axis=None))


def read(path: Path) -> Image.Image:
    return Image.open(path).convert("RGB")


def kept(cache: Path, compute: Callable[[], Any], *identity: Any) -> np.ndarray:
    """Returns what was computed for these arrays and names before, or else computes it."""
    file = cache / f"{hashlib.sha256(b''.join(np.asarray(part).tobytes() for part in identity)).hexdigest()}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        result = np.asarray(compute())
        with replacing(file) as partial:
            np.save(partial, result)
    return np.load(file)


@contextlib.contextmanager
def sharing(cache: Path) -> Iterator[None]:
    """Lets classifiers of the default backbone share each tile's patches, and each search."""
    embed, search = defects._embed, defects._distances

    def kept_embed(network: Any, pixels: np.ndarray, readout: Any) -> np.ndarray:
        return kept(cache, lambda: embed(network, pixels, readout), pixels)

    def kept_search(patches: np.ndarray, bank: Any, mask: np.ndarray) -> np.ndarray:
        return kept(cache, lambda: search(patches, bank, mask), patches, np.asarray(bank)[:4], mask)

    with mock.patch.multiple(defects, _embed=kept_embed, _distances=kept_search):
        yield


@functools.cache
def default_backbone() -> Any:
    return load_backbone(quick_name("accurate"))


def fitted(files: list[Path], normal: str | None = None) -> Classifier:
    labels = ["defective" if is_defective(path) else GOOD for path in files]
    return Classifier(backbone=default_backbone(), normal=normal).fit(files, labels)


def answers(classifier: Classifier, queries: list[Path]) -> list[Answer]:
    """Answers by way of the feature cache, as `ifr score` does."""
    return answers_by_cache(classifier.model_, list(sources(queries)))


def parse(parser: argparse.ArgumentParser, queries: int, draws: int) -> argparse.Namespace:
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--queries", type=int, default=queries, help="the most good ones, and defective ones")
    parser.add_argument("--draws", type=int, default=draws)
    parser.add_argument("--cache", type=Path, default=Path("defects_cache"))
    return parser.parse_args()


def show(rows: dict[str, Any], *headers: str) -> None:
    table = [[name, *row] for name, row in rows.items()] + [["Mean", *np.mean(list(rows.values()), axis=0)]]
    print(tabulate(table, ["Set", *headers], "github", floatfmt=".1f"), flush=True)


def accuracy(parser: argparse.ArgumentParser) -> None:
    """The AUROC from good images alone and with examples of defects, and the false alarms when 5% are asked for."""
    arguments, rows = parse(parser, queries=60, draws=5), {}
    for folder in arguments.folders:
        good, defective, queries = Split.of(folder, arguments.queries)
        rng, found = np.random.default_rng(0), []
        with sharing(arguments.cache):
            for draw in range(arguments.draws):
                several = [good[place] for place in rng.permutation(DRAWN_FROM)[:SHOTS]]
                examples = several + [defective[place] for place in rng.permutation(DEFECT_POOL)[:EXAMPLES]]
                scores: list[Any] = [fitted(files).anomaly_score(queries) for files in (good[draw : draw + 1], several)]
                scores.append([answer.logits[0] - answer.logits[1] for answer in answers(fitted(examples), queries)])
                scores.append([answer.anomaly for answer in answers(fitted(examples, GOOD), queries)])
                found.append([auroc(queries, own) for own in scores])
            is_flagged, is_bad = fitted(good).anomaly_score(queries) > 1, np.array(list(map(is_defective, queries)))
        rows[folder.name] = [*np.mean(found, axis=0), 100 * is_flagged[~is_bad].mean(), 100 * is_flagged[is_bad].mean()]
        print(folder.name, np.round(rows[folder.name], 1), flush=True)
    show(rows, "1 good", "8 good", "8 and 4: Pyramid", "8 and 4: both", "20 good: false alarms", "20 good: found")


def peer(parser: argparse.ArgumentParser) -> None:
    """The AUROC of images and of pixels from one good image, beside AnomalyDINO's on the same draws."""
    parser.add_argument("--peer-only", action="store_true", help="only fill the cache with AnomalyDINO's distances")
    arguments, rows = parse(parser, queries=60, draws=5), {}
    for folder in arguments.folders:
        good, _, queries = Split.of(folder, arguments.queries)
        theirs, found = _their_maps(folder, good[: arguments.draws], queries, arguments.cache), []
        for path, (their_scores, their_maps) in zip(good, [] if arguments.peer_only else theirs, strict=False):
            with sharing(arguments.cache):
                ours = fitted([path])
                scores, maps = ours.anomaly_score(queries), ours.anomaly_map(queries)
            images = [auroc(queries, own) for own in (scores, their_scores)]
            found.append(images + [pixel_auroc(queries, own) for own in (maps, their_maps)])
        rows[folder.name] = np.mean(found or [[np.nan] * 4], axis=0)
    show(rows, "Images: ours", "Images: AnomalyDINO", "Pixels: ours", "Pixels: AnomalyDINO")


def _their_maps(folder: Path, good: list[Path], queries: list[Path], cache: Path) -> list[tuple[list, list]]:
    """Returns for each good image AnomalyDINO's scores and maps of the queries."""
    from benchmarks.pytorch.anomaly_dino import AnomalyDINO, image_score, pixel_map

    model = AnomalyDINO(folder.name)
    bank = functools.cache(lambda path: model.bank(read(path)))
    patches = functools.cache(lambda path: model.patches(read(path)))

    def distances(query: Path, path: Path) -> np.ndarray:
        return kept(cache, lambda: model.distances(patches(query), bank(path)), read(query), read(path))

    grids = [[distances(query, path) for query in queries] for path in good]
    sizes = [read(query).size for query in queries]
    return [(list(map(image_score, own)), list(map(pixel_map, own, sizes))) for own in grids]


def mvtec(parser: argparse.ArgumentParser) -> None:
    """The AUROC on the whole test set of products that are in MVTec AD's own layout."""
    parser.add_argument("--shots", type=int, nargs="+", default=[1, SHOTS])
    arguments, rows = parse(parser, queries=0, draws=5), {}
    for folder in arguments.folders:
        good, queries = sorted(folder.glob(f"train/{GOOD}/*.*")), sorted(folder.glob("test/*/*.*"))
        with sharing(arguments.cache):
            rows[folder.name] = [
                np.mean([auroc(queries, fitted(files).anomaly_score(queries)) for files in draws])
                for shots in arguments.shots
                for draws in [[good[draw * shots :][:shots] for draw in range(arguments.draws)]]
            ]
    show(rows, *(f"{shots} good" for shots in arguments.shots))


def speed(parser: argparse.ArgumentParser) -> None:
    """The milliseconds from an image's file to its score, beside AnomalyDINO's, at one shot and at eight."""
    arguments, rows = parse(parser, queries=2, draws=3), {}
    for folder in arguments.folders:
        good, _, queries = Split.of(folder, arguments.queries)
        works = [work for shots in (1, SHOTS) for work in _to_time(folder, good[:shots], queries, arguments.cache)]
        medians(*works[::3], repeats=1)
        rows[folder.name] = 1000 * np.array(medians(*works, repeats=arguments.draws)) / len(queries)
        print(folder.name, rows[folder.name].round(), flush=True)
    show(rows, *(f"{shots}: {name}" for shots in (1, SHOTS) for name in ("anomaly_score", "assess", "AnomalyDINO")))


def _to_time(folder: Path, good: list[Path], queries: list[Path], cache: Path) -> list[Callable[[], Any]]:
    import torch

    from benchmarks.pytorch.anomaly_dino import ANGLES, AnomalyDINO, image_score

    with sharing(cache):
        ours = fitted(good)
        ours.assess(queries)
    theirs = AnomalyDINO(folder.name)
    # An exact search takes as long whatever the bank holds.
    bank = theirs.patches(read(good[0])).flatten(0, 1).repeat(len(ANGLES) * len(good), 1)
    bank = torch.nn.functional.normalize(bank)
    return [
        lambda: ours.anomaly_score(queries),
        lambda: ours.assess(queries),
        lambda: [image_score(theirs.distances(theirs.patches(read(path)), bank)) for path in queries],
    ]


if __name__ == "__main__":
    run_one_of(accuracy, peer, mvtec, speed)
