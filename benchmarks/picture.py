"""Draws docs/readme.png and docs/explain.png from class folders of photographs: `python -m benchmarks.picture FOLDER`.

The manual's are of the `clothing` domain, whose photographs are CC0. The seed alone chooses the images.
"""

import argparse
import io
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from PIL import Image, ImageOps

import ifr_jax
from ifr_jax import Classifier
from ifr_jax.evaluation.schedule import NamedEpisode

WAYS, SHOTS = 5, 3
DOCS = Path(__file__).parents[1] / "docs"

_SIDE = 200
_RIGHT, _WRONG = ("\N{CHECK MARK}", "#00694d"), ("\N{BALLOT X}", "#c23b00")
_PALETTE_SIZE = 256


def show(axes: Axes, path: str, label: str, colour: str) -> None:
    with Image.open(path) as photo:
        axes.imshow(ImageOps.fit(photo.convert("RGB"), (_SIDE, _SIDE)))
    axes.set(xticks=[], yticks=[], frame_on=False)
    axes.set_title(label, color=colour, fontsize=11, pad=3)


def draw_support(part: SubFigure, episode: NamedEpisode) -> None:
    part.suptitle(f"You label {SHOTS} photos of each class", fontsize=14, fontweight="bold")
    part.supxlabel("The classifier is fitted to these alone.", fontsize=11)
    for label, column in enumerate(part.subplots(SHOTS, WAYS).T):
        paths = [path for path, own in zip(episode.support, episode.support_labels, strict=True) if own == label]
        for axes, path in zip(column, paths, strict=True):
            show(axes, path, episode.classes[label], "black")


def draw_queries(part: SubFigure, episode: NamedEpisode, predicted: np.ndarray) -> None:
    """Shows the episode's first queries, right or wrong, and counts all of them."""
    is_right = predicted == np.array(episode.classes)[episode.query_labels]
    part.suptitle("It labels new photos", fontsize=14, fontweight="bold")
    part.supxlabel(
        f"These are the first {SHOTS * WAYS}. Of all {len(is_right)}, it gets {is_right.sum()} right.", fontsize=11
    )
    for index, axes in enumerate(part.subplots(SHOTS, WAYS).flat):
        mark, colour = _RIGHT if is_right[index] else _WRONG
        show(axes, episode.query[index], f"{predicted[index]} {mark}", colour)


def overview(episode: NamedEpisode, classifier: Classifier) -> Figure:
    """Returns labelled photographs on the left, and the classifier's labels for others on the right."""
    figure = Figure(figsize=(11.5, 4.5), layout="constrained")
    left, middle, right = figure.subfigures(1, 3, squeeze=False, width_ratios=(10, 1, 10)).flat
    draw_support(left, episode)
    middle.text(0.5, 0.48, "\N{RIGHTWARDS ARROW}", fontsize=36, ha="center", va="center")
    draw_queries(right, episode, classifier.predict(episode.query))
    return figure


def save(figure: Figure, path: Path) -> None:
    """Writes a PNG with a dithered palette, to keep the file small."""
    figure.savefig(file := io.BytesIO(), format="png", dpi=100)
    picture = Image.open(file).convert("RGB")
    palette = picture.quantize(_PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, kmeans=3)
    picture.quantize(palette=palette).save(path, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()

    (episode,) = ifr_jax.episodes(flags.folder, f"{WAYS}way{SHOTS}shot", num_episodes=1, seed=flags.seed)
    names = np.array(episode.classes)
    default = Classifier().fit(episode.support, names[episode.support_labels])
    fast = Classifier(backbone="fast").fit(episode.support, names[episode.support_labels])
    save(overview(episode, default), DOCS / "readme.png")
    save(default.explain(episode.query[0], fast), DOCS / "explain.png")


if __name__ == "__main__":
    main()
