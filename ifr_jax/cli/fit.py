"""The commands that make and check a classifier: `ifr suggest`, `fit`, `add`, `score` and `export`."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path

from PIL import Image

from ifr_jax.backbones.loading import as_backbone
from ifr_jax.classifier import Settings, saving
from ifr_jax.classifier.export import export_model
from ifr_jax.classifier.fitting import fit_classifier
from ifr_jax.classifier.inputs import MAX_UNLABELLED, at_most, file_source, files_at, read_labelled
from ifr_jax.classifier.page import render_page
from ifr_jax.classifier.predicting import Model
from ifr_jax.classifier.report import CAVEAT, Report, held_out_outcomes, score_model
from ifr_jax.classifier.sorting import ImageCopier
from ifr_jax.classifier.suggesting import suggest_images
from ifr_jax.cli.messages import print_in_utf8, say
from ifr_jax.data.sources.options import SourceOptions, without_options
from ifr_jax.errors import InputError, check_integer
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.storage import files
from ifr_jax.storage.files import standard_spelling
from ifr_jax.storage.folders import check_series, sole_writer
from ifr_jax.text import csv_line

_PAGE_MARK, _MARK_WITHIN = b'<meta name="generator" content="ifr_jax">', 300
_SCORE_CAVEAT = "Later images will fare alike only if they resemble these, and if none of these was used for fitting."


def fit(arguments: Namespace) -> None:
    """`ifr fit` and `ifr add`, which starts from the classifier MODEL and its settings."""
    output = arguments.output or arguments.model
    for folder in map(without_options, arguments.sources):
        if output.resolve().is_relative_to(Path(standard_spelling(folder)).expanduser().resolve()):
            raise InputError(f"{output} is inside {folder} and would count as a class; choose another.")
    check_series(saving.FORMAT, output)
    _check_page(arguments.report)
    cache_programs()
    sources = _sources(arguments)
    with sole_writer(output):  # From before MODEL is read, or one of two additions at once would be lost.
        if arguments.command == "add":
            earlier, _, settings = saving.load(arguments.model)
        else:
            earlier, settings = None, Settings.of(arguments)
        images = sources[0] if len(sources) == 1 else sources
        model, report = fit_classifier(settings, images, None, arguments.unlabelled, earlier)
        saving.save(output, saving.Saved(model, report, settings), arguments.private)
    print(f"{report}\n\nWrote {output}.")
    if arguments.report and report.num_held_out:
        _write_page(arguments.report, _held_out_page(model))
    elif arguments.report:
        say(f"no image could be held out, so there is nothing to show in {arguments.report}.")


def score(arguments: Namespace) -> None:
    _check_page(arguments.report)
    cache_programs()
    model = saving.load(arguments.model).model
    labelled = read_labelled(_sources(arguments), None, "test")
    outcomes = score_model(model, labelled)
    sizes = {outcomes.labels[recall.place]: recall.size for recall in outcomes.recalls}
    print(Report(sizes, layout=labelled.layout).with_outcomes(outcomes).as_score())

    def thumbnail(row: int) -> Image.Image | None:
        with contextlib.suppress(InputError):  # It may have gone since it was labelled.
            return labelled.images[row].decoded_by(model.decoding).load()
        return None

    if arguments.report:
        _write_page(arguments.report, render_page(outcomes, "The classifier on other images", _SCORE_CAVEAT, thumbnail))


def export(arguments: Namespace) -> None:
    cache_programs()
    agreement = export_model(saving.load(arguments.model).model, arguments.output, arguments.int8)
    print(f"{agreement}\nWrote {arguments.output}.")


def suggest(arguments: Namespace) -> int:
    check_integer("--count", arguments.count, minimum=1)
    images = at_most(map(file_source, files_at(arguments.folder)), MAX_UNLABELLED, "unlabelled")
    if len(images) == 1:
        images[0].original()  # A folder that is missing or empty is refused before the backbone loads.
    copier = None if arguments.copy_to is None else ImageCopier(arguments.copy_to, [arguments.folder], arguments.model)
    cache_programs()
    known = as_backbone(arguments.backbone) if arguments.model is None else saving.load(arguments.model).model
    picked, unreadable = suggest_images(images, arguments.count, known)

    paths = [images[place].name for place in picked]
    if copier is not None:
        for path in paths:
            copier.copy(path)
        say(f"{copier} Move each into a subfolder there that is named for its class.")
    print_in_utf8()
    sys.stdout.writelines(csv_line([cell]) for cell in ["path", *paths])
    for error in unreadable:
        say(str(error))
    if unreadable:
        say(f"{len(unreadable):,} of {len(images):,} could not be read; the choice is among the rest.")
    return 1 if unreadable else 0


def _sources(arguments: Namespace) -> list[str]:
    """Returns each SOURCE with the flags that say how to read it, as `SOURCE@OPTION=VALUE`."""
    return [source + SourceOptions.among(arguments).suffix for source in arguments.sources]


def _held_out_page(model: Model) -> str:
    held, outcomes = held_out_outcomes(model, with_familiarity=True)
    thumbnails = model.gallery.thumbnails

    def thumbnail(row: int) -> Image.Image | None:
        return None if thumbnails is None else Image.fromarray(thumbnails[held[row]])

    return render_page(outcomes, "The labelled images, each held out", CAVEAT, thumbnail)


def _check_page(path: Path | None) -> None:
    """Refuses to let `--report` replace anything but an earlier page."""
    if path is None or not path.exists():
        return
    if not (path.is_file() and _PAGE_MARK in files.read(path, size=_MARK_WITHIN)):
        raise InputError(f"{path} exists and is not a page from --report; choose another.")


def _write_page(path: Path, page: str) -> None:
    _check_page(path)
    with files.explaining_failure(path):
        files.write(path, page.encode())
    print(f"Wrote {path}.")
