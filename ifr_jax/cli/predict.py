"""Prints predictions, as CSV or JSON Lines.

`ifr predict`. It imports nothing that only fitting needs, so that it starts quickly.

`ifr suggest`.

`ifr explain` and `ifr tokens`.
"""

import codecs
import io
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import ifr_jax
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.classifier import saving
from ifr_jax.classifier.examples import MAX_UNLABELLED, at_most, file_source, files_at
from ifr_jax.classifier.fitting import Recipe
from ifr_jax.classifier.labels import folder_names
from ifr_jax.classifier.predicting import Answer, Model, label_and_keep, label_each, label_stream
from ifr_jax.classifier.sorting import Filer
from ifr_jax.classifier.suggesting import suggest_images
from ifr_jax.cli.messages import WAITING, say
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.text import csv_line

_DIGITS = 6


class Prediction(NamedTuple):
    """An image's likeliest labels with their probabilities, of which an unreadable image has none."""

    path: str
    best: list[tuple[Any, float]]
    familiarity: float | None
    is_refused: bool = False

    def shown(self, top_k: int) -> list[tuple[Any, float | None]]:
        """Returns so many pairs. A refused image keeps its probabilities, and has no labels."""
        pairs = [(None if self.is_refused else label, round(p, _DIGITS)) for label, p in self.best]
        return [*pairs, *[(None, None)] * (top_k - len(pairs))]

    @property
    def shown_familiarity(self) -> float | None:
        """Significant digits keep the order of the least familiar images."""
        return None if self.familiarity is None else float(f"{self.familiarity:.{_DIGITS}g}")


def print_in_utf8() -> None:
    """Makes a file or a pipe get the same bytes on every system."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace", newline="")


def start_csv(top_k: int, with_familiarity: bool, bom: bool) -> Callable[[Prediction], None]:
    """Prints the header, and returns what prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]
    print(csv_line([*header, "familiarity"] if with_familiarity else header), end="", flush=True)

    def write(prediction: Prediction) -> None:
        row = [prediction.path, *(cell for pair in prediction.shown(top_k) for cell in pair)]
        print(csv_line([*row, prediction.shown_familiarity] if with_familiarity else row), end="", flush=True)

    return write


def write_json(prediction: Prediction) -> None:
    """Prints one line."""
    top = [{"label": label, "probability": probability} for label, probability in prediction.shown(1)]
    line = {"path": prediction.path, **top[0]} | ({"top": top} if len(top) > 1 else {})
    if prediction.familiarity is not None:
        line["familiarity"] = prediction.shown_familiarity
    print(json.dumps(line, default=repr), flush=True)


_STANDARD_INPUT = "-"
_QUIET_SECONDS = 2


def predict(arguments: Namespace) -> int:
    check_integer("--top-k", arguments.top_k, minimum=1)
    reads_input, rejects = _STANDARD_INPUT in arguments.paths, arguments.reject is not None
    if reads_input and len(arguments.paths) > 1:
        raise InputError("Give - alone, to read paths from standard input; or give only paths.")
    if reads_input and sys.stdin is None:
        raise InputError("Standard input is closed; give paths in place of -.")
    cache_programs()
    model, *_ = saving.load(arguments.model)
    if rejects:
        model.check_familiarity()
    elif len(model.labels) == 1:
        say("this classifier has one class, which every image gets; add --reject 0.05 to find those unlike it.")
    filer = None if arguments.sort_into is None else Filer(arguments.sort_into, arguments.paths, arguments.model)
    subfolders = [] if filer is None else _subfolders(model, filer)

    with activity("listing the images"):  # Once, so that a file that then vanishes is still counted.
        listed = [] if reads_input else [found for path in arguments.paths for found in files_at(path)]
    images = list(map(file_source, listed))
    if reads_input:
        replies = label_each(model, _sources_from_input(), rejects)
    else:
        replies = label_stream(model, images, rejects) if filer is None else iter(label_and_keep(model, images))

    print_in_utf8()
    top_k = min(arguments.top_k, len(model.labels))
    write = start_csv(top_k, rejects, arguments.bom) if arguments.format == "csv" else write_json
    total = failures = 0
    with progress_bar("labelling", len(listed), "image", delay=_QUIET_SECONDS) as bar:
        for path, answer in replies:
            if sys.stdout.isatty():
                bar.clear()
            if isinstance(answer, InputError):
                say(str(answer))
                failures += 1
                if reads_input:  # So that a program which waits for each answer gets one.
                    write(Prediction(path, [], None))
            else:
                prediction = _prediction(model, path, answer, top_k, arguments.reject)
                if filer is not None:  # A refused image stays loose, since `fit` would take any folder for a class.
                    filer.copy(path, "" if prediction.is_refused else subfolders[answer.logits.argmax()])
                write(prediction)
            total += 1
            bar.update()
    if filer is not None:
        say(str(filer))
    if failures:
        say(f"{failures:,} of {total:,} could not be read; the rest are labelled.")
    return 1 if failures else 0


def _prediction(model: Model, path: str, answer: Answer, top_k: int, reject: float | None) -> Prediction:
    probabilities = answer.probabilities
    best = [(model.labels[k], probabilities[k].item()) for k in np.argsort(-probabilities, kind="stable")[:top_k]]
    if reject is None or answer.pooled is None:
        return Prediction(path, best, None)
    familiarity = model.familiarity_of(answer.pooled[None]).item()
    return Prediction(path, best, familiarity, is_refused=familiarity < reject)


def _subfolders(model: Model, filer: Filer) -> list[str]:
    names = folder_names(model.labels)
    for name in names:
        filer.check_subfolder(name)
    if changed := [
        f"{label!r} as {name}" for label, name in zip(model.labels, names, strict=True) if name != str(label)
    ]:
        say(f"some labels cannot name a folder, and are spelled otherwise: {first_few(changed)}.")
    return names


def _sources_from_input() -> Iterator[Source]:
    """Reads a path from each line, as soon as it is whole."""
    while True:
        with activity(WAITING):
            line = sys.stdin.buffer.readline()
        if not line:
            return
        if path := os.fsdecode(line.removeprefix(codecs.BOM_UTF8).rstrip(b"\r\n")):
            yield from (file_source(found, path) for found in files_at(path))


def suggest(arguments: Namespace) -> int:
    check_integer("--count", arguments.count, minimum=1)
    images = at_most(map(file_source, files_at(arguments.folder)), MAX_UNLABELLED, "unlabelled")
    if len(images) == 1:
        images[0].original()  # A folder that is missing or empty is refused before the backbone loads.
    filer = None if arguments.copy_to is None else Filer(arguments.copy_to, [arguments.folder], arguments.model)
    cache_programs()
    recipe = Recipe(backbone=arguments.backbone)
    known = recipe.load_backbone() if arguments.model is None else Recipe.load(arguments.model)[1]
    picked, unreadable = suggest_images(images, arguments.count, known)

    paths = [images[place].name for place in picked]
    if filer is not None:
        for path in paths:
            filer.copy(path)
        say(f"{filer} Move each into a subfolder there that is named for its class.")
    print_in_utf8()
    sys.stdout.writelines(csv_line([cell]) for cell in ["path", *paths])
    for error in unreadable:
        say(str(error))
    if unreadable:
        say(f"{len(unreadable):,} of {len(images):,} could not be read; the choice is among the rest.")
    return 1 if unreadable else 0


if TYPE_CHECKING:
    from matplotlib.figure import Figure


def explain(arguments: Namespace) -> None:
    if arguments.output.exists() and Path(arguments.image).exists() and arguments.output.samefile(arguments.image):
        raise InputError(f"{arguments.output} is the image itself; choose another --output.")
    cache_programs()
    first, *others = map(ifr_jax.Classifier.load, [arguments.model, *arguments.compare])
    _write(first.explain(arguments.image, *others, label=arguments.label), arguments.output)


def tokens(arguments: Namespace) -> None:
    cache_programs()
    name = DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone
    backbone = ifr_jax.load_backbone(name, image_size=arguments.image_size)
    choice = {"ways": arguments.ways, "shots": arguments.shots, "seed": arguments.seed}
    _write(ifr_jax.draw_token_weights(arguments.folder, backbone=backbone, **choice), arguments.output)


def _write(figure: "Figure", output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise InputError(f"Cannot write {output} ({error.strerror}); choose another --output.") from error
    print(f"Wrote {output}.")
