"""`ifr fit`, `ifr add`, `ifr score` and `ifr export`."""

import collections
from argparse import Namespace
from pathlib import Path

from ifr_jax.classifier.export.onnx_file import export_model
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.inputs import read_labelled
from ifr_jax.classifier.model import Model
from ifr_jax.classifier.recipe import Recipe
from ifr_jax.classifier.saving import FORMAT
from ifr_jax.classifier.scoring import score_model
from ifr_jax.cli.pages import check_page, write_fit_page, write_score_page
from ifr_jax.data.sources.source_options import SourceOptions, without_options
from ifr_jax.errors import InputError
from ifr_jax.runtime.caches import cache_programs
from ifr_jax.storage.locks import sole_writer
from ifr_jax.storage.paths import standard_spelling
from ifr_jax.storage.series import check_series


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
