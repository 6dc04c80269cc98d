"""The commands that look at images: `ifr predict`, `explain` and `tokens`.

So that `predict` starts quickly, nothing is imported here that only fitting or drawing needs. The other two reach that
through `ifr_jax`, which imports each name on first use.
"""

import codecs
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

import ifr_jax
from ifr_jax.backbones.loading import DEFAULT_BACKBONE
from ifr_jax.classifier import saving
from ifr_jax.classifier.inputs import file_source, files_at
from ifr_jax.classifier.inspection import writing_heat_maps
from ifr_jax.classifier.labels import folder_names
from ifr_jax.classifier.predicting import Answer, Model, Reply, label_and_cache, label_each, label_stream, softmax
from ifr_jax.classifier.report import Outlook
from ifr_jax.classifier.sorting import LOOSE, Sorter
from ifr_jax.cli.messages import WAITING, print_in_utf8, say
from ifr_jax.core.outputs import IMAGES
from ifr_jax.errors import InputError, check_integer
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.runtime.progress import activity, progress_bar
from ifr_jax.storage.outputs import Writer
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
    anomaly: float | None = None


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
    elif len(model.labels) == 1 and model.defects is None:
        say("this classifier has one class, which every image gets; add --reject 0.05 to find those unlike it.")
    if (maps := arguments.heatmaps) is not None:
        model.check_defects()
        if any(maps.resolve().is_relative_to(Path(path).expanduser().resolve()) for path in arguments.paths):
            raise InputError(f"{maps} is among the images, and its pictures would count as such; choose another.")
    with_pooled = rejects or model.readouts[0] != IMAGES  # For any other method, that costs no second pass.
    subfolders = folder_names(model.labels)
    sorter = None
    if arguments.sort_into is not None:
        labels = dict(zip(subfolders, map(str, model.labels), strict=True))
        sorter = Sorter(arguments.sort_into, labels, arguments.paths, arguments.model)

    def sorting(replies: Iterable[Reply], sorter: Sorter) -> Iterator[Reply]:
        with sorter.working():
            for path, answer in replies:
                if not isinstance(answer, InputError):
                    is_refused = _prediction(model, path, answer, 1, arguments.reject).is_refused
                    is_refused |= len(model.labels) == 1 and not rejects and (answer.anomaly or 0) > 1
                    sorter.copy(path, LOOSE if is_refused else subfolders[answer.logits.argmax()])
                yield path, answer
        say(str(sorter))

    def drawing(replies: Iterable[Reply], images: list[Source]) -> Iterable[Reply]:
        return replies if maps is None else writing_heat_maps(model, replies, images, maps, arguments.overwrite)

    if reads_input:
        replies = drawing(label_each(model, _sources_from_input(), with_pooled), [])
        return _print_replies(model, replies if sorter is None else sorting(replies, sorter), 0, arguments)
    with activity("listing the images"):  # Once, so that a file that then vanishes is still counted.
        listed = [found for path in arguments.paths for found in files_at(path)]
        images = list(map(file_source, listed if sorter is None else sorter.originals(listed)))
    if sorter is None:
        return _print_replies(model, drawing(label_stream(model, images, with_pooled), images), len(images), arguments)
    # All are sorted before any is printed, since the reader of the output may stop the command.
    replies = list(sorting(drawing(label_and_cache(model, images), images), sorter))
    return _print_replies(model, replies, len(images), arguments)


def _print_replies(model: Model, replies: Iterable[Reply], count: int, arguments: Namespace) -> int:
    """Prints a row for each image, and returns the exit status."""
    print_in_utf8()
    top_k, rejects = min(arguments.top_k, len(model.labels)), arguments.reject is not None
    scores = ["familiarity"] * rejects + ["anomaly"] * (model.defects is not None)
    write = _start_csv(top_k, scores, arguments.bom) if arguments.format == "csv" else _print_json
    total, failures, outlook = 0, 0, Outlook()
    with progress_bar("labelling", count, "image", delay=_QUIET_SECONDS) as bar:
        for path, answer in replies:
            if sys.stdout.isatty():
                bar.clear()
            if isinstance(answer, InputError):
                say(str(answer))
                failures += 1
                if _STANDARD_INPUT in arguments.paths:  # So that a program which waits for each answer gets one.
                    write(_Prediction(path, [(None, None)] * (top_k if arguments.format == "csv" else 1)))
            else:
                write(_prediction(model, path, answer, top_k, arguments.reject))
                outlook = outlook.after(answer)
            total += 1
            bar.update()
    for sentence in outlook.sentences(model):
        say(sentence)
    if failures:
        say(f"{failures:,} of {total:,} could not be read; the rest are labelled.")
    return 1 if failures else 0


def _prediction(model: Model, path: str, answer: Answer, top_k: int, reject: float | None) -> _Prediction:
    probabilities = softmax(answer.logits)
    likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
    familiarity, is_refused = None, False
    if reject is not None and answer.familiarity is not None:
        familiarity = float(f"{answer.familiarity:.{_DIGITS}g}")  # Significant digits keep the least familiar in order.
        is_refused = answer.familiarity < reject
    best = [(None if is_refused else model.labels[k], round(probabilities[k].item(), _DIGITS)) for k in likeliest]
    anomaly = None if answer.anomaly is None else round(answer.anomaly, _DIGITS)
    return _Prediction(path, best, familiarity, is_refused, anomaly)


def _start_csv(top_k: int, scores: list[str], bom: bool) -> Callable[[_Prediction], None]:
    """Prints the header, and returns a function that prints a row."""
    if bom:
        sys.stdout.write("\N{BYTE ORDER MARK}")
    suffixes = ["", *(f"_{rank}" for rank in range(2, top_k + 1))]
    header = ["path", *(name + suffix for suffix in suffixes for name in ("label", "probability"))]
    print(csv_line(header + scores), end="", flush=True)

    def print_row(prediction: _Prediction) -> None:
        row = [prediction.path, *(cell for pair in prediction.best for cell in pair)]
        print(csv_line(row + [getattr(prediction, name) for name in scores]), end="", flush=True)

    return print_row


def _print_json(prediction: _Prediction) -> None:
    top = [{"label": label, "probability": probability} for label, probability in prediction.best]
    line = {"path": prediction.path, **top[0]} | ({"top": top} if len(top) > 1 else {})
    line |= {name: score for name in ("familiarity", "anomaly") if (score := getattr(prediction, name)) is not None}
    print(json.dumps(line, default=repr), flush=True)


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
    Writer.of_single_files(arguments.overwrite).check(arguments.output)
    cache_programs()
    first, *others = map(ifr_jax.Classifier.load, [arguments.model, *arguments.compare])
    _write_figure(first.explain(arguments.image, *others, label=arguments.label), arguments)


def tokens(arguments: Namespace) -> None:
    Writer.of_single_files(arguments.overwrite).check(arguments.output)
    cache_programs()
    name = DEFAULT_BACKBONE if arguments.backbone is None else arguments.backbone
    backbone = ifr_jax.load_backbone(name, image_size=arguments.image_size)
    choice = {"ways": arguments.ways, "shots": arguments.shots, "seed": arguments.seed}
    _write_figure(ifr_jax.draw_token_weights(arguments.folder, backbone=backbone, **choice), arguments)


def _write_figure(figure: "Figure", arguments: Namespace) -> None:
    with Writer.of_single_files(arguments.overwrite).open(arguments.output) as file:
        figure.savefig(file, format=arguments.output.suffix[1:].lower())
    print(f"Wrote {arguments.output}.")
