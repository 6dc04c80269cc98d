"""`ifr fit`, `ifr add`, `ifr score` and `ifr export`."""

import collections
from argparse import Namespace
from pathlib import Path

from ifr_jax.classifier.estimator import Classifier
from ifr_jax.classifier.findings import Report
from ifr_jax.classifier.inputs import read_labelled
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
    classifier = Classifier(
        arguments.method,
        arguments.backbone,
        image_size=arguments.image_size,
        pooling=arguments.pooling,
        names=arguments.names,
        seed=arguments.seed,
    )
    sources = _sources(arguments)
    with sole_writer(arguments.output):
        classifier.fit(sources[0] if len(sources) == 1 else sources, unlabelled=arguments.unlabelled)
        _finish(classifier, arguments, arguments.output)


def add(arguments: Namespace) -> None:
    output = arguments.output or arguments.model
    _check_outputs(arguments, output)
    cache_programs()
    with sole_writer(output):  # From before it is read, or one of two additions at once would be lost.
        classifier = Classifier.load(arguments.model)
        classifier.partial_fit(_sources(arguments), unlabelled=arguments.unlabelled)
        _finish(classifier, arguments, output)


def score(arguments: Namespace) -> None:
    check_page(arguments.report)
    cache_programs()
    model = Classifier.load(arguments.model).model_
    labelled = read_labelled(_sources(arguments), None, "test")
    outcomes = score_model(model, labelled)
    sizes = {outcomes.labels[place]: size for place, size in sorted(collections.Counter(outcomes.given).items())}
    print(Report(sizes, layout=labelled.layout).with_outcomes(outcomes).as_score())
    if arguments.report:
        write_score_page(arguments.report, model, outcomes, labelled.images)


def export(arguments: Namespace) -> None:
    cache_programs()
    Classifier.load(arguments.model).export(arguments.output, int8=arguments.int8)
    print(f"Wrote {arguments.output}.")


def _sources(arguments: Namespace) -> list[str]:
    return [source + SourceOptions.among(arguments).suffix for source in arguments.sources]


def _check_outputs(arguments: Namespace, output: Path) -> None:
    for folder in map(without_options, arguments.sources):
        if output.resolve().is_relative_to(Path(standard_spelling(folder)).expanduser().resolve()):
            raise InputError(f"{output} is inside {folder} and would count as a class; choose another.")
    check_series(FORMAT, output)
    check_page(arguments.report)


def _finish(classifier: Classifier, arguments: Namespace, output: Path) -> None:
    classifier.save(output, private=arguments.private)
    print(f"{classifier.report_}\n\nWrote {output}.")
    if arguments.report:
        write_fit_page(arguments.report, classifier.model_)
