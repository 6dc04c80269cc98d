"""The commands that make, check and correct a classifier: `ifr suggest`, `fit`, `add`, `edit`, `info` and others."""

import contextlib
import json
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

from PIL import Image

from ifr_jax.backbones.loading import as_backbone, quick_name
from ifr_jax.classifier import Settings, editing, saving
from ifr_jax.classifier.export import export_model
from ifr_jax.classifier.fitting import fit_classifier
from ifr_jax.classifier.inputs import MAX_UNLABELLED, at_most, file_source, files_at, read_labelled
from ifr_jax.classifier.inspection import fit_cards, score_cards, score_findings
from ifr_jax.classifier.page import Thumbnail, render_page
from ifr_jax.classifier.places import located, picture_of, with_thumbnail
from ifr_jax.classifier.report import Outcomes, Report, held_out_outcomes, left_out_notes, score_model
from ifr_jax.classifier.sorting import Sorter
from ifr_jax.classifier.suggesting import suggest_images
from ifr_jax.cli.messages import print_in_utf8, say
from ifr_jax.data.sources.options import SourceOptions, without_options
from ifr_jax.errors import InputError, check_integer
from ifr_jax.runtime.compilation import cache_programs
from ifr_jax.storage.files import standard_spelling
from ifr_jax.storage.folders import check_series, sole_writer
from ifr_jax.storage.outputs import Writer
from ifr_jax.text import csv_line, spelled_out

_SCORE_CAVEAT = "Later images will fare alike only if they resemble these."


def fit(arguments: Namespace) -> None:
    """`ifr fit` and `ifr add`, which starts from the classifier MODEL and its settings."""
    output = arguments.output or arguments.model
    for folder in map(without_options, arguments.sources):
        if output.resolve().is_relative_to(Path(standard_spelling(folder)).expanduser().resolve()):
            raise InputError(f"{output} is inside {folder} and would count as a class; choose another.")
    _check_page(arguments)
    sources = _sources(arguments)

    def fitted() -> saving.Saved:
        earlier, _, settings = (
            saving.load(arguments.model) if arguments.command == "add" else (None, None, Settings.of(arguments))
        )
        given = {name: getattr(arguments, name) for name in ("normal", "false_alarms")}
        settings = settings._replace(**{name: value for name, value in given.items() if value is not None})
        images = sources[0] if len(sources) == 1 else sources
        fit = fit_classifier(settings, images, None, arguments.unlabelled, earlier, arguments.group_by)
        return saving.Saved(*fit, settings)

    model, report, _ = _replace_classifier(output, fitted, arguments)
    if arguments.report:  # Before anything is printed, since the reader of the output may stop the command.
        held, outcomes = held_out_outcomes(model, with_familiarity=True)
        examples = located(model)
        notes = list(filter(None, [report.verdict, *left_out_notes(report.num_guesses), report.advice]))
        _write_page(
            arguments,
            outcomes,
            "The labelled images, each held out",
            notes,
            lambda row: picture_of(with_thumbnail(model, examples[held[row]])),
            report,
            defects=report.defects,
            cards=fit_cards(model),
        )
    print(f"{report}\n\nWrote {' and '.join(map(str, filter(None, [output, arguments.report])))}.")


def edit(arguments: Namespace) -> None:
    output, changes = arguments.output or arguments.model, (arguments.rename, arguments.remove_class, arguments.remove)
    if not (any(changes) or arguments.private or arguments.keep_images):
        raise InputError("There is nothing to change; give --rename, --remove-class, --remove or --private.")

    def edited() -> saving.Saved:
        saved = saving.load(arguments.model)
        return editing.edit(saved, *changes, arguments.unlabelled, is_text=True) if any(changes) else saved

    print(f"{_replace_classifier(output, edited, arguments).report}\n\nWrote {output}.")


def _replace_classifier(output: Path, make: Callable[[], saving.Saved], arguments: Namespace) -> saving.Saved:
    check_series(saving.FORMAT, output)
    cache_programs()
    with sole_writer(output):  # From before MODEL is read, or one of two changes at once would be lost.
        saved = make()
        saving.save(output, saved, False if arguments.private else arguments.keep_images or None, arguments.overwrite)
    return saved


def info(arguments: Namespace) -> None:
    facts = editing.describe(saving.load(arguments.model))
    if arguments.json:
        print(
            json.dumps(
                facts | {"classes": {str(label): size for label, size in facts["classes"].items()}},
                indent=2,
                default=str,
            )
        )
        return
    estimate, holds = facts["estimate"], facts["holds"]
    accuracy = "{accuracy:.1%}, from {images:,} held-out images (95% interval {low:.0%} to {high:.0%})"
    lines = [
        f"Backbone: {facts['backbone']}",
        f"Method: {facts['method']}",
        f"Estimated accuracy: {accuracy.format(**estimate) if estimate else 'unknown'}",
        f"Of its {facts['images']:,} images it holds the features, {holds['thumbnails'] or 'no'} thumbnails and "
        f"{holds['names'] or 'no'} file names.",
        "",
        "Classes, and their images:",
        *(
            f"  {label}: {size:,}{' (normal)' * (label == facts.get('normal'))}"
            for label, size in facts["classes"].items()
        ),
    ]
    print(*map(spelled_out, lines), sep="\n")


def score(arguments: Namespace) -> None:
    _check_page(arguments)
    cache_programs()
    model = saving.load(arguments.model).model
    if arguments.masks:
        model.check_defects()
    labelled = read_labelled(_sources(arguments), None, "test")
    counted, outcomes, notes = score_model(model, labelled)
    images = [labelled.images[image] for image in counted]
    sizes = {outcomes.labels[recall.place]: recall.size for recall in outcomes.recalls}
    report = Report(sizes, layout=labelled.layout, defects=score_findings(model, outcomes, images, arguments.masks))
    cards = score_cards(model, outcomes, images)
    if report.defects and len(model.labels) == 1:  # Its accuracy would be only the share of good images.
        outcomes = outcomes._replace(given=outcomes.given[:0])

    def thumbnail(row: int) -> Image.Image | None:
        with contextlib.suppress(InputError):  # It may have gone since it was labelled.
            return images[row].decoded_by(model.decoding).load()
        return None

    if arguments.report:
        title, defects = "The classifier on other images", report.defects
        _write_page(arguments, outcomes, title, [*notes, _SCORE_CAVEAT], thumbnail, defects=defects, cards=cards)
    print((report.with_outcomes(outcomes) if len(outcomes.given) else report).as_score(notes))
    if arguments.report:
        print(f"Wrote {arguments.report}.")


def export(arguments: Namespace) -> None:
    cache_programs()
    agreement = export_model(saving.load(arguments.model).model, arguments.output, arguments.int8, arguments.overwrite)
    print(f"{agreement}\nWrote {arguments.output}.")


def suggest(arguments: Namespace) -> int:
    check_integer("--count", arguments.count, minimum=1)
    sorter = None if arguments.copy_to is None else Sorter(arguments.copy_to, {}, [arguments.folder], arguments.model)
    found = files_at(arguments.folder) if sorter is None else sorter.originals(files_at(arguments.folder))
    images = at_most(map(file_source, found), MAX_UNLABELLED, "unlabelled")
    if len(images) == 1:
        images[0].original()  # A folder that is missing or empty is refused before the backbone loads.
    cache_programs()
    known = (
        as_backbone(quick_name(arguments.backbone)) if arguments.model is None else saving.load(arguments.model).model
    )
    picked, unreadable = suggest_images(images, arguments.count, known)

    paths = [images[place].name for place in picked]
    if sorter is not None:
        with sorter.working():
            for path in paths:
                sorter.copy(path)
        say(f"{sorter} Move each into a subfolder there that is named for its class.")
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


def _check_page(arguments: Namespace) -> None:
    if arguments.report:
        Writer.of_single_files(arguments.overwrite).check(arguments.report)


def _write_page(
    arguments: Namespace,
    outcomes: Outcomes,
    title: str,
    notes: list[str],
    thumbnail: Thumbnail,
    report: Report | None = None,
    **defects: Any,
) -> None:
    page = render_page(outcomes, title, notes, None if arguments.private else thumbnail, report, **defects)
    Writer.of_single_files(arguments.overwrite).write(arguments.report, page.encode())
