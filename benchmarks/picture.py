"""Draws docs/readme.png and docs/explain.png from class folders of photographs: `python -m benchmarks.picture FOLDER`.

The manual's are of the `clothing` domain, whose photographs are CC0. The seed alone chooses the images.
"""

import argparse
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image, ImageOps

import ifr_jax
from ifr_jax import Classifier
from ifr_jax.evaluation.named_episodes import NamedEpisode

PROTOCOL, SHOTS = "5way3shot", 3
DOCS = Path(__file__).parents[1] / "docs"

_NEW_ROWS, _NEW_COLUMNS = 2, 4
_SIDE = 200
_RIGHT, _WRONG = "#00694d", "#c23b00"
_PALETTE_SIZE = 256


def show(axes: Axes, path: str) -> None:
    with Image.open(path) as photo:
        axes.imshow(ImageOps.fit(photo.convert("RGB"), (_SIDE, _SIDE)))
    axes.set(xticks=[], yticks=[], frame_on=False)


def draw_support(part: SubFigure, episode: NamedEpisode) -> None:
    part.suptitle(f"You label {SHOTS} photos of each class", fontsize=14, fontweight="bold")
    for label, column in enumerate(part.subplots(SHOTS, len(episode.classes)).T):
        column[0].set_title(episode.classes[label], fontsize=12)
        paths = [path for path, own in zip(episode.support, episode.support_labels, strict=True) if own == label]
        for axes, path in zip(column, paths, strict=True):
            show(axes, path)


def draw_queries(part: SubFigure, episode: NamedEpisode, classes: Sequence[str], probabilities: np.ndarray) -> None:
    """Shows the episode's first queries, right or wrong."""
    part.suptitle("It labels new photos", fontsize=14, fontweight="bold")
    for index, axes in enumerate(part.subplots(_NEW_ROWS, _NEW_COLUMNS).flat):
        show(axes, episode.query[index])
        predicted, truth = classes[probabilities[index].argmax()], episode.classes[episode.query_labels[index]]
        verdict, colour = ("\N{CHECK MARK}", _RIGHT) if predicted == truth else (f"\N{BALLOT X} is {truth}", _WRONG)
        axes.set_xlabel(f"{predicted}\n{probabilities[index].max():.0%} {verdict}", color=colour, fontsize=12)


def overview(episode: NamedEpisode, classifier: Classifier) -> Figure:
    """Returns labelled photographs on the left, and the classifier's labels for others on the right."""
    figure = Figure(figsize=(11, 3.9), layout="constrained")
    left, middle, right = figure.subfigures(1, 3, width_ratios=(10, 1, 9))
    draw_support(left, episode)
    middle.text(0.5, 0.45, "\N{RIGHTWARDS ARROW}", fontsize=36, ha="center", va="center")
    probabilities = classifier.predict_proba(episode.query[: _NEW_ROWS * _NEW_COLUMNS])
    draw_queries(right, episode, classifier.classes_.tolist(), probabilities)
    return figure


def save(figure: Figure, path: Path) -> None:
    """Writes a PNG with a palette, which takes about a third of the bytes."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    Image.open(file).convert("RGB").quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=3).save(
        path, optimize=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    (episode,) = ifr_jax.episodes(flags.folder, PROTOCOL, num_episodes=1, seed=flags.seed)
    names = np.array(episode.classes)
    default = Classifier().fit(episode.support, names[episode.support_labels])
    fast = Classifier(backbone="fast").fit(episode.support, names[episode.support_labels])
    save(overview(episode, default), DOCS / "readme.png")
    save(default.explain(episode.query[0], fast), DOCS / "explain.png")
    accuracy = default.score(episode.query, names[episode.query_labels])
    print(f"The default classifier is right on {accuracy:.1%} of the episode's {len(episode.query)} queries.")


if __name__ == "__main__":
    main()
