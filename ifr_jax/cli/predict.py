"""The commands that look at images: `ifr predict`, `explain` and `tokens`.

So that `predict` starts quickly, nothing is imported here that only fitting or drawing needs. The other two reach that
through `ifr_jax`, which imports each name on first use.
"""

import codecs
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
from ifr_jax.classifier.inputs import file_source, files_at
from ifr_jax.classifier.labels import folder_names
from ifr_jax.classifier.predicting import Answer, Model, label_and_cache, label_each, label_stream, softmax
from ifr_jax.classifier.sorting import ImageCopier
from ifr_jax.cli.messages import WAITING, print_in_utf8, say
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.text import csv_line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DIGITS = 6
_STANDARD_INPUT = "-"
_QUIET_SECONDS = 2


class _Prediction(NamedTuple):
    """One line of output: an image's likeliest labels and their probabilities. A refused image's labels are None."""

    path: str
    best: list[tuple[Any, float | None]]
    familiarity: float | None = None
    is_refused: bool = False


def predict(arguments: Namespace) -> int:
    check_integer("--top-k", arguments.top_k, minimum=1)
    reads_input, rejects = _STANDARD_INPUT in arguments.paths, arguments.reject is not None
    if reads_input and len(arguments.paths) > 1:
        raise InputError("Give - alone, to read paths from standard input; or give only paths.")
    if reads_input and sys.stdin is None:
        raise InputError("Standard input is closed; give paths in place of -.")
    cache_programs()
    model = saving.load(arguments.model).model
    if rejects:
        model.check_familiarity()
    elif len(model.labels) == 1:
        say("this classifier has one class, which every image gets; add --reject 0.05 to find those unlike it.")
    copier = None if arguments.sort_into is None else ImageCopier(arguments.sort_into, arguments.paths, arguments.model)
    subfolders = [] if copier is None else _subfolders(model, copier)

    with activity("listing the images"):  # Once, so that a file that then vanishes is still counted.
        listed = [] if reads_input else [found for path in arguments.paths for found in files_at(path)]
    images = list(map(file_source, listed))
    if reads_input:
        replies = label_each(model, _sources_from_input(), rejects)
    else:
        replies = label_stream(model, images, rejects) if copier is None else iter(label_and_cache(model, images))

    print_in_utf8()
    top_k = min(arguments.top_k, len(model.labels))
    write = _start_csv(top_k, rejects, arguments.bom) if arguments.format == "csv" else _print_json
    total = failures = 0
    with progress_bar("labelling", len(listed), "image", delay=_QUIET_SECONDS) as bar:
        for path, answer in replies:
            if sys.stdout.isatty():
                bar.clear()
            if isinstance(answer, InputError):
                say(str(answer))
                failures += 1
                if reads_input:  # So that a program which waits for each answer gets one.
                    write(_Prediction(path, [(None, None)] * (top_k if arguments.format == "csv" else 1)))
            else:
                prediction = _prediction(model, path, answer, top_k, arguments.reject)
                if copier is not None:  # A refused image stays loose, since `fit` would take any folder for a class.
                    copier.copy(path, "" if prediction.is_refused else subfolders[answer.logits.argmax()])
                write(prediction)
            total += 1
            bar.update()
    if copier is not None:
        say(str(copier))
    if failures:
        say(f"{failures:,} of {total:,} could not be read; the rest are labelled.")
    return 1 if failures else 0


def _prediction(model: Model, path: str, answer: Answer, top_k: int, reject: float | None) -> _Prediction:
    probabilities = softmax(answer.logits)
    likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
    familiarity, is_refused = None, False
    if reject is not None and answer.pooled is not None:
        exact = model.familiarity_of(answer.pooled[None]).item()
        familiarity = float(f"{exact:.{_DIGITS}g}")  # Significant digits keep the order of the least familiar.
        is_refused = exact < reject
    best = [(None if is_refused else model.labels[k], round(probabilities[k].item(), _DIGITS)) for k in likeliest]
    return _Prediction(path, best, familiarity, is_refused)


def _start_csv(top_k: int, with_familiarity: bool, bom: bool) -> Callable[[_Prediction], None]:
    """Prints the header, and returns a function that prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]
    print(csv_line([*header, "familiarity"] if with_familiarity else header), end="", flush=True)

    def print_row(prediction: _Prediction) -> None:
        row = [prediction.path, *(cell for pair in prediction.best for cell in pair)]
        print(csv_line([*row, prediction.familiarity] if with_familiarity else row), end="", flush=True)

    return print_row


def _print_json(prediction: _Prediction) -> None:
    top = [{"label": label, "probability": probability} for label, probability in prediction.best]
    line = {"path": prediction.path, **top[0]} | ({"top": top} if len(top) > 1 else {})
    if prediction.familiarity is not None:
        line["familiarity"] = prediction.familiarity
    print(json.dumps(line, default=repr), flush=True)


def _subfolders(model: Model, copier: ImageCopier) -> list[str]:
    """Returns each class's folder for `--sort-into`, or refuses one that cannot be used."""
    names = folder_names(model.labels)
    for name in names:
        copier.check_subfolder(name)
    changed = [f"{label!r} as {name}" for label, name in zip(model.labels, names, strict=True) if name != str(label)]
    if changed:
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


def explain(arguments: Namespace) -> None:
    if arguments.output.exists() and Path(arguments.image).exists() and arguments.output.samefile(arguments.image):
        raise InputError(f"{arguments.output} is the image itself; choose another --output.")
    cache_programs()
    first, *others = map(ifr_jax.Classifier.load, [arguments.model, *arguments.compare])
    _write_figure(first.explain(arguments.image, *others, label=arguments.label), arguments.output)


def tokens(arguments: Namespace) -> None:
    cache_programs()
    name = DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone
    backbone = ifr_jax.load_backbone(name, image_size=arguments.image_size)
    choice = {"ways": arguments.ways, "shots": arguments.shots, "seed": arguments.seed}
    _write_figure(ifr_jax.draw_token_weights(arguments.folder, backbone=backbone, **choice), arguments.output)


def _write_figure(figure: "Figure", output: Path) -> None:
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except OSError as error:
        raise InputError(f"Cannot write {output} ({error.strerror}); choose another --output.") from error
    print(f"Wrote {output}.")
