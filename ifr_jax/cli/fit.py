"""Writes the page that `--report` asks for.

`ifr fit`, `ifr add`, `ifr score` and `ifr export`.
"""

import collections
import contextlib
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from ifr_jax.classifier.examples import read_labelled
from ifr_jax.classifier.export import export_model
from ifr_jax.classifier.fitting import Recipe, held_out_outcomes
from ifr_jax.classifier.page import render_page
from ifr_jax.classifier.predicting import Model
from ifr_jax.classifier.report import CAVEAT, Outcomes, Report, score_model
from ifr_jax.classifier.saving import FORMAT
from ifr_jax.cli.messages import say
from ifr_jax.data.sources.options import SourceOptions, without_options
from ifr_jax.errors import InputError
from ifr_jax.features.decoding import Source
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.storage import files
from ifr_jax.storage.files import standard_spelling
from ifr_jax.storage.folders import check_series, sole_writer

_OUR_MARK, _MARK_WITHIN = b'<meta name="generator" content="ifr_jax">', 300
_SCORE_CAVEAT = "Later images will fare alike only if they resemble these, and if none of these was used for fitting."


def check_page(path: Path | None) -> None:
    """Refuses to replace anything but an earlier page."""
    if path is None or not path.exists():
        return
    if not (path.is_file() and _OUR_MARK in files.read(path, size=_MARK_WITHIN)):
        raise InputError(f"{path} exists and is not a page from --report; choose another.")


def write_fit_page(path: Path, model: Model) -> None:
    """Shows how the images that a model was just fitted to fared when they were held out."""
    if model.held_out is None or np.isnan(model.held_out).all():
        say(f"no image could be held out, so there is nothing to show in {path}.")
        return
    held, outcomes = held_out_outcomes(model, with_familiarity=True)
    thumbnails = model.gallery.thumbnails

    def thumbnail(row: int) -> Image.Image | None:
        return None if thumbnails is None else Image.fromarray(thumbnails[held[row]])

    _write(path, render_page(outcomes, "The labelled images, each held out", CAVEAT, thumbnail))


def write_score_page(path: Path, model: Model, outcomes: Outcomes, images: Sequence[Source]) -> None:
    """Shows how other images fared."""

    def thumbnail(row: int) -> Image.Image | None:
        with contextlib.suppress(InputError):  # It may have gone since it was labelled.
            return images[row].decoded_by(model.decoding).load()
        return None

    _write(path, render_page(outcomes, "The classifier on other images", _SCORE_CAVEAT, thumbnail))


def _write(path: Path, page: str) -> None:
    check_page(path)
    with files.explaining_failure(path):
        files.write(path, page.encode())
    print(f"Wrote {path}.")


def fit(arguments: Namespace) -> None:
    _check_outputs(arguments, arguments.output)
    cache_programs()
    recipe = Recipe(*(getattr(arguments, name) for name in Recipe._fields))
    sources = _sources(arguments)
    with sole_writer(arguments.output):
        model, report = recipe.fit(sources[0] if len(sources) == 1 else sources, None, arguments.unlabelled)
        recipe.save(arguments.output, model, report, arguments.private)
    _show(model, report, arguments.output, arguments.report)


def add(arguments: Namespace) -> None:
    output = arguments.output or arguments.model
    _check_outputs(arguments, output)
    cache_programs()
    with sole_writer(output):  # From before it is read, or one of two additions at once would be lost.
        recipe, earlier, _ = Recipe.load(arguments.model)
        model, report = recipe.add(earlier, _sources(arguments), None, arguments.unlabelled)
        recipe.save(output, model, report, arguments.private)
    _show(model, report, output, arguments.report)


def score(arguments: Namespace) -> None:
    check_page(arguments.report)
    cache_programs()
    _, model, _ = Recipe.load(arguments.model)
    labelled = read_labelled(_sources(arguments), None, "test")
    outcomes = score_model(model, labelled)
    sizes = {outcomes.labels[place]: size for place, size in sorted(collections.Counter(outcomes.given).items())}
    print(Report(sizes, layout=labelled.layout).with_outcomes(outcomes).as_score())
    if arguments.report:
        write_score_page(arguments.report, model, outcomes, labelled.images)


def export(arguments: Namespace) -> None:
    cache_programs()
    _, model, _ = Recipe.load(arguments.model)
    print(f"{export_model(model, arguments.output, arguments.int8)}\nWrote {arguments.output}.")


def _sources(arguments: Namespace) -> list[str]:
    return [source + SourceOptions.among(arguments).suffix for source in arguments.sources]


def _check_outputs(arguments: Namespace, output: Path) -> None:
    for folder in map(without_options, arguments.sources):
        if output.resolve().is_relative_to(Path(standard_spelling(folder)).expanduser().resolve()):
            raise InputError(f"{output} is inside {folder} and would count as a class; choose another.")
    check_series(FORMAT, output)
    check_page(arguments.report)


def _show(model: Model, report: Report, output: Path, page: Path | None) -> None:
    print(f"{report}\n\nWrote {output}.")
    if page:
        write_fit_page(page, model)
