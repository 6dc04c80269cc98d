"""`ifr predict`. It imports nothing that only fitting needs, so that it starts quickly."""

import codecs
import os
import sys
from argparse import Namespace
from collections.abc import Iterator

import numpy as np

from ifr_jax.classifier import saving
from ifr_jax.classifier.filing import Filer
from ifr_jax.classifier.folder_names import folder_names
from ifr_jax.classifier.inputs import file_source, files_at
from ifr_jax.classifier.labelling import Answer, label_and_keep, label_each, label_stream
from ifr_jax.classifier.model import Model
from ifr_jax.cli.heartbeat import WAITING
from ifr_jax.cli.messages import say
from ifr_jax.cli.predictions import Prediction, print_in_utf8, start_csv, write_json
from ifr_jax.errors import InputError, check_integer, first_few
from ifr_jax.features.originals import Source
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.runtime.progress import activity, progress_bar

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
